#include "cpu/segments.h"

#include <memory>
#include <type_traits>

#include "cpu/one_thread.h"
#include "cpu/walk.h"

namespace xent::cpu {
namespace {

SegmentWalk* walk_for([[maybe_unused]] InstructionSet set) {
#ifdef __x86_64__
  if (set == InstructionSet::kAvx512) return avx512::walk_segments;
  if (set == InstructionSet::kAvx2) return avx2::walk_segments;
#endif
  return portable::walk_segments;
}

template <class T>
void run_rows(const SegmentProblem& problem, SegmentWalk* walk, int64_t first, int64_t end) {
  using Acc = Accumulator<T>;
  const OneThread group;
  const auto selection = std::make_unique<Selection<Acc>>();
  for (int64_t row = first; row < end; ++row) {
    if (!problem.has_partials) walk(problem, row, false);
    if (problem.k > 0) {
      TopK<Acc, OneThread>(problem, *selection, group)
          .template select<T>(problem.loss.layout.locate(row));
      walk(problem, row, true);
    }
    merge_segments<Acc>(problem, row, group);
  }
}

}  // namespace

void run_segments(const SegmentProblem& problem, ParallelFor parallel_for, InstructionSet set) {
  in_parallel(problem.loss.rows, parallel_for, [&](int64_t first, int64_t end) {
    with_floats(problem.loss.logits, [&](auto* logits) {
      run_rows<std::remove_pointer_t<decltype(logits)>>(problem, walk_for(set), first, end);
    });
  });
}

}  // namespace xent::cpu
