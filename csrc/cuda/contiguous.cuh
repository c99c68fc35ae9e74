// The kernel for contiguous rows. Staged, it holds each row in shared memory from the sum to the
// gradient: one read and one write. Streamed, it holds nothing, which suits the loss alone.
#pragma once

#include "cuda/pack_walk.cuh"
#include "cuda/staging.cuh"

namespace xent::cuda {

// Starts to copy a team's slice into its part of the stage, and returns where it will be.
template <class T>
__device__ __forceinline__ const T* stage_slice(const T* slice, int length, const Operand& array,
                                                const Stage& stage, const Plan& plan,
                                                const Team& team) {
  T* part = reinterpret_cast<T*>(shared_memory() + stage.offset) + team.index() * stage.pitch;
  T* copy = place_like(slice, part, plan.alignment);
  if (length > 0) stage_run(copy, slice, length, array, plan.alignment, team.lane(), plan.lanes);
  return copy;
}

template <class V, bool kStaged>
__global__ void __launch_bounds__(kMaxThreads) contiguous_rows(const __grid_constant__ Job job) {
  using Logit = typename V::Logit;
  using Target = typename V::Target;
  // Global loads need 64 bytes a thread in flight. Shared memory answers quickly, and a second
  // array takes half of the registers.
  constexpr int kDepth = (kStaged ? 2 : 4) / (may_read_weights(V::kProfile) ? 2 : 1);
  const Problem& problem = job.problem;
  const Plan& plan = job.plan;

  join_launch_chain();
  if (guess_was_right(problem)) return;
  Team team(plan);
  Totals totals;
  const int first_class = min(team.rank() * plan.slice, problem.classes);
  const int length = min(plan.slice, problem.classes - first_class);

  for (int64_t step = team.cluster(); step < plan.steps; step += plan.clusters) {
    const int64_t index = step * plan.tile_rows + team.index();
    const Offsets offsets = problem.layout.locate(index);
    Row<V> row(job, offsets, index < problem.rows, team);
    const Logit* logits = problem.logits.as<Logit>() + offsets.logits;
    const Target* targets = problem.target.as<Target>() + offsets.target;
    PackWalk<V, kDepth> walk{problem,     plan,   logits + first_class, targets + first_class,
                             first_class, length, team.lane()};

    if constexpr (kStaged) {
      const int wanted = row.kept() ? length : 0;
      walk.logits = stage_slice(walk.logits, wanted, problem.logits, plan.logits, plan, team);
      if (reads_targets<V::kProfile>(problem)) {
        walk.targets = stage_slice(walk.targets, wanted, problem.target, plan.target, plan, team);
      }
    }
    row.prepare(logits, 1);
    if constexpr (kStaged) {
      wait_for_copies();
      team.sync();
    }

    walk.absorb(row);
    row.finish(team, totals);
    walk.write_output(row, problem.output.as<Logit>() + offsets.output + first_class);
    // The next row's copies must not land on what another thread has yet to read.
    if (kStaged && step + plan.clusters < plan.steps) team.sync();
  }
  publish(problem, plan, team, totals);
}

}  // namespace xent::cuda
