// The kernel for long contiguous rows, such as a language model's logits. It is bound by memory, so
// its aim is to read each logit once and to write its gradient once.
//
// A team takes one row at a time. It is part of a warp for a short row, a block for a long one, or
// a cluster of blocks that each take a slice. Each thread reads every `lanes`-th pack of its
// block's slice into a record, and the team merges the records. The thread then goes over the row
// again and writes the gradient.
//
// With `kStaged`, the team first copies its row to shared memory with cp.async, and both passes
// read that copy. Without it, both read global memory. That suits the loss alone, rows that are
// still in cache, and rows too long for shared memory. A staged team also prefetches a later
// row into L2, which keeps the memory busy while the team computes.
#pragma once

#include "cuda/device/fixed_order_walk.cuh"
#include "cuda/device/held_pack_walk.cuh"
#include "cuda/device/pack_walk.cuh"
#include "cuda/device/staging.cuh"

namespace xent::cuda {

template <class T, Span kSpan>
__device__ __forceinline__ T* place_of_slice(const T* slice, const Stage& stage, const Plan& plan,
                                             const Team<kSpan>& team) {
  T* part = reinterpret_cast<T*>(shared_memory() + stage.offset) + team.index() * stage.pitch;
  return place_like(slice, part, plan.alignment);
}

// Starts to copy a team's slice into its part of the stage, and returns where it will be.
template <class T, Span kSpan>
__device__ __forceinline__ const T* stage_slice(const T* slice, int length, const Operand& array,
                                                const Stage& stage, const Plan& plan,
                                                const Team<kSpan>& team) {
  T* copy = place_of_slice(slice, stage, plan, team);
  if (length > 0) stage_run(copy, slice, length, array, plan.alignment, team.lane(), team.lanes());
  return copy;
}

// Starts to copy `length` of the walk's logits and targets, and points the walk to the copies.
template <class V, class Walk, Span kSpan>
__device__ __forceinline__ void stage(Walk& walk, int length, const Job& job,
                                      const Team<kSpan>& team) {
  const Problem& problem = job.problem;
  const Plan& plan = job.plan;
  // A divergence is bound by its instructions, and whole packs of both rows take few to copy.
  if constexpr (V::Loss::kComparesRows && sizeof(typename V::Logit) == sizeof(typename V::Target)) {
    if ((misalignment(walk.logits) | misalignment(walk.targets) | length % Walk::kSize) == 0) {
      auto* logits = place_of_slice(walk.logits, plan.logits, plan, team);
      auto* targets = place_of_slice(walk.targets, plan.target, plan, team);
      XENT_NO_UNROLL
      for (int at = team.lane() * Walk::kSize; at < length; at += team.lanes() * Walk::kSize) {
        copy_async(logits + at, walk.logits + at);
        copy_async(targets + at, walk.targets + at);
      }
      walk.logits = logits;
      walk.targets = targets;
      return;
    }
  }
  walk.logits = stage_slice(walk.logits, length, problem.logits, plan.logits, plan, team);
  if constexpr (V::Loss::kMayReadTargets) {
    const int of_target = reads_targets<typename V::Loss>(problem) ? length : 0;
    walk.targets = stage_slice(walk.targets, of_target, problem.target, plan.target, plan, team);
  }
}

// Prefetches the whole packs of a row's slice, unless the row is ignored and will not be read.
template <class V>
__device__ __forceinline__ void prefetch_slice(const Problem& problem, int64_t index,
                                               int first_class, int length) {
  using Logit = typename V::Logit;
  if (index >= problem.rows) return;
  const Offsets offsets = problem.layout.locate(index);
  const int64_t label = fetch_label<V>(problem, offsets.target, true);
  if (reads_labels<typename V::Loss>(problem) && label == problem.ignore_index) return;
  const Logit* slice = problem.logits.as<Logit>() + offsets.logits + first_class;
  const Peeled<Logit> run(slice, length, kPackBytes);
  if (run.packs > 0) prefetch_to_l2(slice + run.head, run.packs * kPackBytes);
}

template <class V, Span kSpan, bool kStaged>
__global__ void __launch_bounds__(resident_threads(
    kStaged || V::kLogProbsPass == LogProbsPass::kForward, sizeof(typename V::Logit),
    V::Loss::kMayCap || V::Loss::kMayKeepStats || V::Loss::kComparesRows))
    contiguous_rows(const __grid_constant__ Job job) {
  using Logit = typename V::Logit;
  using Target = typename V::Target;
  using Acc = typename V::Acc;
  // 64 bytes a thread in flight, of all arrays together. More would spill registers.
  constexpr int kWeightedDepth = V::Loss::kHasRunTimeOptions ? 1 : 2;
  constexpr int kDepth = V::Loss::kMayReadWeights || V::Loss::kComparesRows ? kWeightedDepth : 4;
  const Problem& problem = job.problem;
  const Plan& plan = job.plan;
  const auto label_of = [&](int64_t index) {
    return fetch_label<V>(problem, problem.layout.locate(index).target, index < problem.rows);
  };

  Team<kSpan> team(plan);
  const Formula<typename V::Loss, Acc> formula(problem);
  const int first_class = min(team.rank() * plan.slice, problem.classes);
  const int length = min(plan.slice, problem.classes - first_class);
  int64_t first_row = int64_t{team.cluster()} * team.per_block();

  wait_for_prior_kernel();
  int64_t label = label_of(first_row + team.index());
  const auto output = Output<Acc>::of(problem);
  if (output.leaves_nothing_to_do(problem)) return;
  team.open();
  Totals totals;

  for (bool more = true; more;) {
    const int64_t index = first_row + team.index();
    const Offsets offsets = problem.layout.locate(index);
    RowOf<V> row(job, formula, output, index, index < problem.rows, label);
    const Logit* logits = problem.logits.as<Logit>() + offsets.logits;
    const Target* targets = problem.target.as<Target>() + offsets.target;
    PackWalk<V, kDepth> walk{problem, logits + first_class, targets + first_class, first_class,
                             length,  plan.alignment,       team.lane(),           team.lanes()};

    row.prepare(logits, 1);
    [[maybe_unused]] const auto& whole = with_held_pack<V, kStaged>(walk, plan, row.kept());
    if constexpr (kStaged) stage<V>(walk, row.kept() ? walk.length : 0, job, team);
    first_row += plan.clusters * team.per_block();
    more = first_row < problem.rows;
    if (more) label = label_of(first_row + team.index());
    if constexpr (kStaged && !V::Loss::kMayReadTargets) {
      if (plan.rows_ahead > 0 && team.lane() == 0) {
        prefetch_slice<V>(problem, index + plan.rows_ahead, first_class, length);
      }
    }
    if constexpr (kStaged) {
      wait_for_copies();
      team.sync();
    }

    const auto own_output = [&] {
      return problem.output.as<Logit>() + offsets.output + first_class;
    };
    if constexpr (V::Loss::kComparesRows) {
      row.template run<kStaged>(whole, team, totals, own_output());
    } else if constexpr (V::kLogProbsPass == LogProbsPass::kForward) {
      FixedOrderWalk<V>{logits, length, plan.alignment, team.lane(), team.lanes()}.absorb(row);
      row.finish(team, totals);
    } else {
      walk.absorb(row);
      if (V::kLogProbsPass == LogProbsPass::kBackward) row.prefetch_id_entries(team.lane());
      row.finish(team, totals);
      walk.write_output(row, own_output());
      row.write_id_entries(team, first_class, length);
    }
    // The next row's copies must not land on what another thread has yet to read.
    if (kStaged && more) team.sync();
  }
  team.close();
  if constexpr (V::kLogProbsPass == LogProbsPass::kNone) reduce_loss(job, team, totals);
}

}  // namespace xent::cuda
