#include "core/layout.h"

#include <algorithm>
#include <stdexcept>
#include <tuple>

namespace xent {
namespace {

auto fields(const Offsets& offsets) {
  return std::make_tuple(offsets.logits, offsets.target, offsets.output, offsets.upstream,
                         offsets.position, offsets.fourth);
}

bool continues(const Axis& inner, const Axis& outer) {
  return fields(advance({}, inner.strides, inner.size)) == fields(outer.strides);
}

}  // namespace

RowLayout make_row_layout(Axis* axes, int count) {
  RowLayout layout;
  if (std::any_of(axes, axes + count, [](const Axis& axis) { return axis.size == 0; })) {
    return layout;
  }
  std::sort(axes, axes + count,
            [](const Axis& a, const Axis& b) { return fields(a.strides) < fields(b.strides); });

  for (const Axis* axis = axes; axis != axes + count; ++axis) {
    if (axis->size == 1) continue;
    Axis& last = layout.axes[layout.rank - 1];
    if (last.size == 1) {
      last = *axis;
    } else if (continues(last, *axis)) {
      last.size *= axis->size;
    } else if (layout.rank < RowLayout::kMaxRank) {
      layout.rows_per_step[layout.rank] = layout.rows_per_step[layout.rank - 1] * last.size;
      layout.axes[layout.rank++] = *axis;
    } else {
      throw std::invalid_argument("input has too many axes that do not lie evenly in memory");
    }
  }
  return layout;
}

RowLayout layout_of_target(RowLayout layout) {
  for (Axis& axis : layout.axes) axis.strides = {0, axis.strides.target};
  return make_row_layout(layout.axes, layout.rank);
}

}  // namespace xent
