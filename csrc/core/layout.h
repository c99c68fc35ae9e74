// Where each row lies in each of a problem's arrays.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace xent {

// One row's offset in each array, in elements. The same type holds one axis's strides.
struct Offsets {
  int64_t logits = 0;
  int64_t target = 0;
  int64_t output = 0;
  int64_t upstream = 0;
  int64_t position = 0;  // in the flattened unreduced loss
  int64_t fourth = 0;    // in a pointwise loss's fourth operand
};

XENT_INLINE Offsets advance(const Offsets& from, const Offsets& strides, int64_t steps) {
  return {from.logits + steps * strides.logits,     from.target + steps * strides.target,
          from.output + steps * strides.output,     from.upstream + steps * strides.upstream,
          from.position + steps * strides.position, from.fourth + steps * strides.fourth};
}

struct Axis {
  int64_t size = 1;
  Offsets strides;
};

// Every axis but the classes', ordered by the logits' strides, smallest first.
struct RowLayout {
  // The layout travels as a kernel argument, so it has a fixed size.
  static constexpr int kMaxRank = 6;

  int rank = 1;
  Axis axes[kMaxRank];

  XENT_INLINE Offsets locate(int64_t row) const {
    Offsets offsets;
    XENT_NO_UNROLL
    for (int axis = rank - 1; axis > 0; --axis) {
      const int64_t steps = row / rows_per_step[axis];
      offsets = advance(offsets, axes[axis].strides, steps);
      row -= steps * rows_per_step[axis];
    }
    return advance(offsets, axes[0].strides, row);
  }

  int64_t rows_per_step[kMaxRank] = {1};
};

// Sorts `axes` in place, and merges neighbours that are contiguous with each other in every array.
// Throws std::invalid_argument when more than kMaxRank remain.
RowLayout make_row_layout(Axis* axes, int count);

// Returns the layout for reading the target alone. It merges axes that only the other arrays keep
// apart.
RowLayout layout_of_target(RowLayout layout);

}  // namespace xent
