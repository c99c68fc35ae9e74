// The kernel for a softmax, or its backward pass, on rows that a team's registers hold. Each team
// takes one row and ends. It goes without `Row`, whose branches would cost 0.4 of 4 µs.
#pragma once

#include "cuda/brief_groups.cuh"
#include "cuda/pack.cuh"
#include "cuda/row.cuh"

namespace xent::cuda {

// A thread's part of one array's row: `kLoads` packs or single elements, `step` elements apart.
template <class T, int kLoads, bool kInPacks>
struct Comb {
  using Acc = Accumulator<T>;
  static constexpr int kWidth = kInPacks ? kPackSize<T> : 1;
  static constexpr int kSize = kLoads * kWidth;

  int step;
  int left;  // elements from its first to the row's end

  __device__ __forceinline__ void load(Acc (&values)[kSize], const T* first, Acc filler) const {
    XENT_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if constexpr (kInPacks) {
        auto pack = Pack<T>::filled(filler);
        if (i * step < left) pack.load_aligned(first + i * step);
        XENT_UNROLL
        for (int j = 0; j < kWidth; ++j) values[i * kWidth + j] = pack[j];
      } else {
        values[i] = widen(i * step < left ? first[i * step] : narrow<T>(filler));
      }
    }
  }

  __device__ __forceinline__ void store(const Acc (&values)[kSize], T* first) const {
    XENT_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if constexpr (kInPacks) {
        Acc own[kWidth];
        memcpy(own, values + i * kWidth, sizeof own);
        const auto pack = Pack<T>::rounded(own);
        if (i * step < left) pack.store_aligned(first + i * step);
      } else {
        if (i * step < left) write(first, i * step, values[i]);
      }
    }
  }
};

template <class V, Span kSpan, int kLoads, bool kInPacks>
__global__ void __launch_bounds__(kMostHoldingThreads) brief_rows(const __grid_constant__ Job job) {
  using Logit = typename V::Logit;
  using Acc = typename V::Acc;
  using Part = Comb<Logit, kLoads, kInPacks>;
  using RowRecord = typename Formula<V::kProfile, Acc>::RowRecord;
  const Problem& problem = job.problem;
  Team<kSpan> team(job.plan);
  const Formula<V::kProfile, Acc> formula(problem);

  const unsigned row = blockIdx.x * team.per_block() + team.index();
  const int first = team.lane() * Part::kWidth;
  const Offsets at = advance({first, first, first}, problem.layout.axes[0].strides, row);
  const Part part{team.lanes() * Part::kWidth, (problem.classes - first) * (row < problem.rows)};

  join_launch_chain();
  Acc logits[Part::kSize];
  Acc targets[Part::kSize] = {};
  part.load(logits, settled(problem.logits.as<Logit>() + at.logits), -INFINITY);
  if constexpr (may_read_targets(V::kProfile)) {
    part.load(targets, settled(problem.target.as<Logit>() + at.target), 0);
  }
  Logit* output = settled(problem.output.as<Logit>() + at.output);
  Element<Acc> batch[Part::kSize];
  XENT_UNROLL
  for (int i = 0; i < Part::kSize; ++i) batch[i] = {logits[i], targets[i]};

  // The max is shared first, so that each term is final and serves the output too.
  using Group = std::conditional_t<kSpan == Span::kWarp, UnbranchedGroup, BlockGroup>;
  const Group group{kSpan == Span::kWarp ? team.lanes() - 1 : job.plan.team.warps - 1};
  auto record = RowRecord::empty();
  if constexpr (RowRecord::kUsesMax) {
    Acc max = record.max;
    XENT_UNROLL
    for (const Acc logit : logits) max = Math<Acc>::max(logit, max);
    formula.make_room_for(record, group.max(max));
  }
  formula.add(record, batch, [](auto&) {}, nullptr);
  record.add_sums_across(group);

  Acc values[Part::kSize];
  formula.outputs(formula.summarise(record, {}, {1}), batch, values);
  part.store(values, output);
}

}  // namespace xent::cuda
