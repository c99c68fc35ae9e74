// The kernel for a softmax, or its backward pass, on contiguous rows that fit a team's registers.
//
// Each team takes one row and exits. It is part of a warp, or a whole block. Each thread loads its
// fragment of the row, the team all-reduces the max and then the sum, and the thread writes its
// outputs from the same registers. It does without `Row`, whose branches for labels would cost 0.4
// µs of 4.
#pragma once

#include "cuda/device/branchless_groups.cuh"
#include "cuda/device/pack.cuh"
#include "cuda/device/row.cuh"

namespace xent::cuda {

// One thread's part of a row: `kLoads` packs or single elements, `step` elements apart.
template <class T, int kLoads, bool kInPacks>
struct SoftmaxFragment {
  using Acc = Accumulator<T>;
  static constexpr int kWidth = kInPacks ? kPackSize<T> : 1;
  static constexpr int kSize = kLoads * kWidth;

  int step;
  int left;  // elements from the fragment's first to the row's end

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
__global__ void __launch_bounds__(kMaxRegisterThreads)
    register_softmax(const __grid_constant__ Job job) {
  using Logit = typename V::Logit;
  using Acc = typename V::Acc;
  using Fragment = SoftmaxFragment<Logit, kLoads, kInPacks>;
  using RowRecord = typename Formula<typename V::Loss, Acc>::RowRecord;
  const Problem& problem = job.problem;
  Team<kSpan> team(job.plan);
  const Formula<typename V::Loss, Acc> formula(problem);

  const unsigned row = blockIdx.x * team.per_block() + team.index();
  const int first = team.lane() * Fragment::kWidth;
  const Offsets at = advance({first, first, first}, problem.layout.axes[0].strides, row);
  const Fragment fragment{team.lanes() * Fragment::kWidth,
                          (problem.classes - first) * (row < problem.rows)};

  wait_for_prior_kernel();
  Acc logits[Fragment::kSize];
  Acc targets[Fragment::kSize] = {};
  fragment.load(logits, opaque(problem.logits.as<Logit>() + at.logits), -INFINITY);
  if constexpr (V::Loss::kMayReadTargets) {
    fragment.load(targets, opaque(problem.target.as<Logit>() + at.target), 0);
  }
  Logit* output = opaque(problem.output.as<Logit>() + at.output);
  Element<Acc> batch[Fragment::kSize];
  XENT_UNROLL
  for (int i = 0; i < Fragment::kSize; ++i) batch[i] = {logits[i], targets[i]};

  // The max is shared first, so that each term is final and serves the output too.
  using Group = std::conditional_t<kSpan == Span::kWarp, BranchlessGroup, BlockGroup>;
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

  Acc values[Fragment::kSize];
  formula.outputs(formula.summarise(record, {}, {1}), batch, values);
  fragment.store(values, output);
}

}  // namespace xent::cuda
