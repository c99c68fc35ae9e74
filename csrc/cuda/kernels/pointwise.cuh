// The kernel for pointwise losses, such as binary cross-entropy. It reads each operand once, and
// writes the gradients or the unreduced loss once.
//
// No element depends on another, so there are no teams. Each thread takes one or two packs along
// the innermost axis, in a grid-stride loop, and keeps a running sum of their losses. The plain
// variant is for one or two contiguous operands of one dtype without a weight, and has none of the
// other's branches.
//
// NVRTC compiles this file too, for a user's loss. So what it includes may use no header of CUDA's,
// and of the standard library only what cuda/nvrtc/standard_library.cuh has.
#pragma once

#include "core/pointwise.h"
#include "cuda/device/pack.cuh"
#include "cuda/device/totals.cuh"

namespace xent::cuda {

// Up to one pack of elements along the innermost axis, from each of the loss's arrays.
template <class T, class Loss, bool kPlain>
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
    XENT_UNROLL
    for (int k = 0; k < kArrays; ++k) {
      const Run run = run_of(problem, k);
      packs_[k] = Pack<T>::filled(1);  // cheaper than a choice for each element later
      if (is_packed(run, k)) load(packs_[k], run.array.template as<T>() + run.start, run.stride);
    }
  }

  // Returns the sum of the losses.
  __device__ __forceinline__ Acc finish(const Problem& problem,
                                        const PointwiseFormula<Loss, Acc>& formula,
                                        bool writes_slopes) const {
    Acc inputs[kArrays][kSize];
    XENT_UNROLL
    for (int k = 0; k < kArrays; ++k) {
      const Run run = run_of(problem, k);
      XENT_UNROLL
      for (int i = 0; i < kSize; ++i) inputs[k][i] = packs_[k][i];
      if (!is_packed(run, k) && run.array.data != nullptr) gather(inputs[k], run);
    }

    Acc sum = 0;
    Acc outputs[Loss::kSlopes][kSize];
    XENT_UNROLL
    for (int i = 0; i < kSize; ++i) {
      Acc point[kWeight + 1];
      XENT_UNROLL
      for (int k = 0; k <= kWeight; ++k) point[k] = k < kArrays ? inputs[k % kArrays][i] : 1;
      const auto result = formula(point, point[kWeight]);
      if (i < length_) sum += result.loss;
      XENT_UNROLL
      for (int k = 0; k < Loss::kSlopes; ++k) outputs[k][i] = result.slopes[k];
      if (!writes_slopes) outputs[0][i] = result.loss;
    }

    const int64_t stride = strides(problem).output;
    if (writes_slopes || !problem.sums_loss()) {
      store(outputs[0], writes_slopes ? problem.output : problem.loss, stride);
    }
    XENT_UNROLL
    for (int k = 1; k < Loss::kSlopes; ++k) {
      if (writes_slopes) store(outputs[k], problem.pointwise.later_outputs[k - 1], stride);
    }
    return sum;
  }

 private:
  // The arrays are numbered: first the operands, and then the weight. One that is absent is 1.
  static constexpr int kWeight = Loss::kOperands;
  static constexpr int kArrays = !kPlain ? kWeight + 1 : Loss::kOperands == 1 ? 1 : 2;

  struct Run {
    const AnyArray& array;
    int64_t start;
    int64_t stride;
  };

  __device__ __forceinline__ Run run_of(const Problem& problem, int k) const {
    const Offsets steps = strides(problem);
    if (k == kWeight) return {problem.pointwise.weight, origin_.upstream, steps.upstream};
    if (k == 0) return {problem.logits, origin_.logits, steps.logits};
    if (k == 1) return {problem.target, origin_.target, steps.target};
    if (k == 2) return {problem.pointwise.third, origin_.position, steps.position};
    return {problem.pointwise.fourth, origin_.fourth, steps.fourth};
  }

  // Arrays of other types are read later, one element at a time.
  static __device__ __forceinline__ bool is_packed(const Run& run, int k) {
    return kPlain || k == 0 || (run.array.data != nullptr && is_own_type(run.array));
  }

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

  __device__ __forceinline__ void gather(Acc (&values)[kSize], const Run& run) const {
    with_numbers(run.array, [&](const auto* from) {
      XENT_UNROLL
      for (int i = 0; i < kSize; ++i) {
        if (i < length_) values[i] = read<Acc>(from + run.start, i * run.stride);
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
  Pack<T> packs_[kArrays];
};

template <class T, class Loss, bool kPlain>
__device__ __forceinline__ void walk_points(const Job& job) {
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
    PointFragment<T, Loss, kPlain> fragments[kDepth];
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

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 750
constexpr int kMostPointBlocks = 4;  // Turing's multiprocessor holds only 1024 threads
#else
constexpr int kMostPointBlocks = 5;
#endif

// The blocks that must fit a multiprocessor, or 0. Left alone, the compiler gives the general
// kernel so many registers that one fewer fits, and too few loads are in flight.
template <class T, class Loss, bool kPlain>
constexpr int kResidentPointBlocks = kPlain || sizeof(T) == 8                ? 0
                                     : sizeof(T) == 2 && Loss::kOperands > 2 ? 4
                                                                             : kMostPointBlocks;

template <class T, class Loss, bool kPlain>
__global__ void __launch_bounds__(kPointThreads, kResidentPointBlocks<T, Loss, kPlain>)
    points(const __grid_constant__ Job job) {
  walk_points<T, Loss, kPlain>(job);
}

}  // namespace xent::cuda
