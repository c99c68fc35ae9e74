#include "cpu/sparse.h"

#include <vector>

namespace xent::cpu {
namespace {

void add_row(float* sums, float factor, const BFloat16* row, int32_t length) {
  for (int32_t unit = 0; unit < length; ++unit) sums[unit] += factor * widen(row[unit]);
}

}  // namespace

void add_sparse(const SparseInputGradient& problem) {
  const SparseRows& entries = problem.entries;
  for (int64_t slot = 0; slot < entries.size(); ++slot) {
    const int64_t id = entries.ids[slot];
    if (id >= entries.classes) continue;
    add_row(problem.sums + slot / entries.slots * problem.hidden, entries.values[slot],
            problem.linear_weight + id * problem.hidden, problem.hidden);
  }
}

void add_sparse(const SparseWeightGradient& problem) {
  const SparseRows& entries = problem.entries;
  for (int64_t at = 0; at < entries.size() && entries.ids[at] < entries.classes;) {
    const int64_t id = entries.ids[at];
    std::vector<float> sums(problem.hidden);
    for (; at < entries.size() && entries.ids[at] == id; ++at) {
      const int64_t row = problem.order[at] / entries.slots;
      add_row(sums.data(), entries.values[problem.order[at]] * problem.row_scales[row],
              problem.input + row * problem.hidden, problem.hidden);
    }
    for (int32_t unit = 0; unit < problem.hidden; ++unit) {
      const int64_t place = id * problem.hidden + unit;
      write(problem.sums, place, read<float>(problem.sums, place) + sums[unit]);
    }
  }
}

}  // namespace xent::cpu
