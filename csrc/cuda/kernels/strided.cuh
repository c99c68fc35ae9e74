// The fallback kernel, which takes any strides, any target dtype and any derivative.
//
// A team takes one row at a time, and each thread takes every `lanes`-th class of it. It reads the
// row from global memory twice, one element at a time: once for the record, and once for the
// output. The planner lays neighbouring threads along the classes or along the rows, whichever
// coalesces.
#pragma once

#include "cuda/device/element_walk.cuh"

namespace xent::cuda {

template <class V>
__global__ void __launch_bounds__(kMaxThreads) strided_rows(const __grid_constant__ Job job) {
  using Logit = typename V::Logit;
  using Any = Strided<AnyArray, int64_t>;
  using Typed = Strided<Logit*, int64_t>;
  const Problem& problem = job.problem;
  const Plan& plan = job.plan;

  Team<Span::kAny> team(plan);
  const Formula<typename V::Loss, typename V::Acc> formula(problem);

  wait_for_prior_kernel();
  const auto output = Output<typename V::Acc>::of(problem);
  if (output.leaves_nothing_to_do(problem)) return;
  team.open();
  Totals totals;

  for (int64_t step = team.cluster(); step < plan.steps; step += plan.clusters) {
    const int64_t index = step * plan.tile_rows + team.index();
    const bool present = index < problem.rows;
    const Offsets offsets = problem.layout.locate(index);
    RowOf<V> row(job, formula, output, index, present,
                 fetch_label<V>(problem, offsets.target, present));

    const Typed logits{problem.logits.as<Logit>(), offsets.logits, problem.logits.class_stride};
    const Any targets{problem.target, offsets.target, problem.target.class_stride};
    const auto outputs = [&] {
      // Only derivatives other than the logits' have a type of their own.
      if constexpr (V::Loss::kIsGeneral) {
        return Any{problem.output, offsets.output, problem.output.class_stride};
      } else {
        return Typed{problem.output.as<Logit>(), offsets.output, problem.output.class_stride};
      }
    }();
    const auto walk =
        element_walk<V>(problem, logits, targets, outputs, team.rank() * plan.lanes + team.lane(),
                        plan.cluster * plan.lanes);
    row.prepare(logits.array + logits.start, logits.stride);
    if constexpr (V::Loss::kComparesRows) {
      row.template run<false>(walk, team, totals);
    } else {
      walk.absorb(row);
      row.finish(team, totals);
      walk.write_output(row, problem.accumulate);
      row.write_id_entries(team, 0, problem.classes);
    }
  }
  team.close();
  reduce_loss(job, team, totals);
}

}  // namespace xent::cuda
