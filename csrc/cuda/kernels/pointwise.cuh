// The kernel for pointwise losses, such as binary cross-entropy. It reads the logits and the
// targets once, and writes the gradient or the unreduced loss once.
//
// No element depends on another, so there are no teams. Each thread takes one or two packs along
// the innermost axis, in a grid-stride loop, and keeps a running sum of their losses. The plain
// variant is for contiguous arrays of one dtype without weights, and has none of the other's
// branches.
#pragma once

#include "core/pointwise.h"
#include "cuda/device/pack.cuh"
#include "cuda/device/totals.cuh"

namespace xent::cuda {

// Up to one pack of elements along the innermost axis. If `kPlain`, all arrays are contiguous and
// of type T, and there are no weights.
template <class T, bool kPlain>
class PointFragment {
 public:
  using Acc = Accumulator<T>;
  static constexpr int kSize = kPackSize<T>;

  // A fragment past the end has no elements.
  __device__ __forceinline__ void start_loads(const Job& job, int64_t index) {
    const Problem& problem = job.problem;
    const int64_t line_size = kPlain ? problem.rows : problem.layout.axes[0].size;
    const int64_t line = kPlain || problem.layout.rank == 1 ? 0 : index / job.plan.tiles_per_line;
    const int64_t start = (index - line * job.plan.tiles_per_line) * kSize;
    const int64_t first = line * line_size + start;
    length_ = first < problem.rows ? static_cast<int>(min(int64_t{kSize}, line_size - start)) : 0;
    origin_ = kPlain ? Offsets{first, first, first} : problem.layout.locate(first);
    load(logits_, problem.logits.as<T>() + origin_.logits, strides(problem).logits);
    if (is_own_type(problem.target)) {
      load(targets_, problem.target.as<T>() + origin_.target, strides(problem).target);
    }
  }

  // Returns the sum of the losses.
  template <class Formula>
  __device__ __forceinline__ Acc finish(const Problem& problem, const Formula& formula,
                                        bool writes_slopes) const {
    Acc targets[kSize];
    Acc weights[kSize];
    Acc pos_weights[kSize];
    XENT_UNROLL
    for (int i = 0; i < kSize; ++i) {
      targets[i] = is_own_type(problem.target) ? targets_[i] : 0;
      weights[i] = pos_weights[i] = 1;
    }
    const Offsets steps = strides(problem);
    if (!is_own_type(problem.target)) gather(targets, problem.target, origin_.target, steps.target);
    if constexpr (!kPlain) {
      gather(weights, problem.pointwise.weight, origin_.upstream, steps.upstream);
      gather(pos_weights, problem.pointwise.pos_weight, origin_.position, steps.position);
    }

    Acc sum = 0;
    Acc values[kSize];
    XENT_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const PointResult<Acc> result = formula({logits_[i], targets[i], pos_weights[i]}, weights[i]);
      if (i < length_) sum += result.loss;
      values[i] = writes_slopes ? result.slope : result.loss;
    }
    if (writes_slopes || !problem.sums_loss()) {
      store(values, writes_slopes ? problem.output : problem.loss, steps.output);
    }
    return sum;
  }

 private:
  static __device__ __forceinline__ Offsets strides(const Problem& problem) {
    return kPlain ? Offsets{1, 1, 1} : problem.layout.axes[0].strides;
  }

  static __device__ __forceinline__ bool is_own_type(const AnyArray& array) {
    return kPlain || array.dtype == kDTypeOf<T>;
  }

  __device__ __forceinline__ bool is_whole_pack(const T* first, int64_t stride) const {
    return length_ == kSize && stride == 1 && misalignment(first) == 0;
  }

  __device__ __forceinline__ void load(Pack<T>& pack, const T* from, int64_t stride) const {
    if (is_whole_pack(from, stride)) return pack.load_aligned(from);
    T elements[kSize];
    XENT_UNROLL
    for (int i = 0; i < kSize; ++i) elements[i] = i < length_ ? from[i * stride] : T{};
    pack = bit_cast<Pack<T>>(elements);
  }

  // An array that is absent leaves `values` as they are.
  __device__ __forceinline__ void gather(Acc (&values)[kSize], const AnyArray& array, int64_t start,
                                         int64_t stride) const {
    if (array.data == nullptr) return;
    with_numbers(array, [&](const auto* from) {
      XENT_UNROLL
      for (int i = 0; i < kSize; ++i) {
        if (i < length_) values[i] = read<Acc>(from + start, i * stride);
      }
    });
  }

  __device__ __forceinline__ void store(const Acc (&values)[kSize], const AnyArray& array,
                                        int64_t stride) const {
    const auto scatter = [&](auto* to) {
      XENT_UNROLL
      for (int i = 0; i < kSize; ++i) {
        if (i < length_) write(to + origin_.output, i * stride, values[i]);
      }
    };
    if (!is_own_type(array)) return with_floats(array, scatter);
    T* first = array.as<T>() + origin_.output;
    if (is_whole_pack(first, stride)) return Pack<T>::rounded(values).store_aligned(first);
    scatter(array.as<T>());
  }

  Offsets origin_;
  int length_;
  Pack<T> logits_;
  Pack<T> targets_;
};

template <class T, class Loss, bool kPlain>
__global__ void __launch_bounds__(kPointThreads) points(const __grid_constant__ Job job) {
  using Acc = Accumulator<T>;
  constexpr int kDepth = packs_in_flight(kPlain);
  const Problem& problem = job.problem;
  const Plan& plan = job.plan;

  wait_for_prior_kernel();
  const auto output = Output<Acc>::of(problem);
  if (output.leaves_nothing_to_do(problem)) return;
  const PointwiseFormula<Loss, Acc> formula(problem.pointwise, output.scale);
  Totals totals;

  for (int64_t step = blockIdx.x; step < plan.steps; step += plan.clusters) {
    PointFragment<T, kPlain> fragments[kDepth];
    XENT_UNROLL
    for (int d = 0; d < kDepth; ++d) {
      fragments[d].start_loads(job, (step * kDepth + d) * kPointThreads + threadIdx.x);
    }
    Acc sum = 0;
    XENT_UNROLL
    for (const auto& fragment : fragments) sum += fragment.finish(problem, formula, output.wanted);
    totals.loss += sum;
  }
  reduce_loss(job, Team<Span::kThread>(plan), totals);
}

}  // namespace xent::cuda
