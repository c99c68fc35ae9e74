// A few threads sum each segment, so even one row can fill the GPU. That is the only kernel here
// that reads all the logits. A block then selects a row's top k, and a warp merges its records.
#include "cuda/kernels/segments.h"

#include <algorithm>
#include <type_traits>

#include "cuda/device/row_warp.cuh"
#include "cuda/host/runtime.cuh"

namespace xent::cuda {
namespace {

constexpr int64_t kMostBlocks = 1 << 20;

// One thread's packs of a segment. They start at fixed classes, so that a row's sums have the same
// order wherever it lies in memory.
template <class T>
class SegmentShare {
 public:
  using Acc = Accumulator<T>;
  static constexpr int kPacks = 6;
  static constexpr int kSize = kPackSize<T>;
  static constexpr int kCount = kPacks * kSize;
  static constexpr int kThreads = kSegmentClasses / kCount;

  static __device__ __forceinline__ int lane() { return threadIdx.x % kThreads; }

  // Counts from the segment's first class.
  static __device__ __forceinline__ int index_of(int i) {
    return (i / kSize * kThreads + lane()) * kSize + i % kSize;
  }

  // The row has `before` classes in front of the segment, and `length` from its start on.
  __device__ __forceinline__ SegmentShare(const T* segment, int before, int length) {
    const int offset = misalignment(segment);
    // A shifted load reads a little on either side.
    if (offset == 0 ? length >= kSegmentClasses : before > 0 && length >= kSegmentClasses + kSize) {
      Pack<T> packs[kPacks];
      XENT_UNROLL
      for (int pack = 0; pack < kPacks; ++pack) {
        const T* from = segment + index_of(pack * kSize);
        offset == 0 ? packs[pack].load_aligned(from) : packs[pack].load_shifted(from, offset);
      }
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) logits_[i] = packs[i / kSize][i % kSize];
    } else {
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        logits_[i] = index_of(i) < length ? read<Acc>(segment, index_of(i)) : 0;
        absent_ |= uint64_t{index_of(i) >= length} << i;
      }
    }
  }

  __device__ __forceinline__ void leave_out(int index) {
    const int pack = index / kSize;
    if (pack % kThreads == lane())
      absent_ |= uint64_t{1} << (pack / kThreads * kSize + index % kSize);
  }

  __device__ __forceinline__ void leave_out_top(const Candidate<Acc>& last, int first) {
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      absent_ |= uint64_t{!last.beats(Candidate<Acc>::of(logits_[i], first + index_of(i)))} << i;
    }
  }

  template <class RowFormula>
  __device__ __forceinline__ auto sum(const RowFormula& formula, int first_class) {
    if (XENT_SELDOM(absent_ != 0)) {
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) logits_[i] = is_present(i) ? logits_[i] : -INFINITY;
    }
    const auto element_at = [&](int i) {
      return Element<Acc>{logits_[i], 0, 1, Element<Acc>::floor_if(is_present(i))};
    };
    const auto class_of = [&](int i) { return first_class + index_of(i); };
    return sum_segment<kCount>(formula, element_at, class_of, WarpGroup{kThreads - 1});
  }

 private:
  __device__ __forceinline__ bool is_present(int i) const { return (absent_ >> i & 1) == 0; }

  Acc logits_[kCount];
  uint64_t absent_ = 0;
};

struct SummingJob {
  SegmentProblem problem;
  bool repeats;  // it takes only the segments that hold the top k, and leaves those classes out

  XENT_INLINE int32_t per_row() const {
    return repeats ? segments_to_repeat(problem) : problem.segments();
  }
};

template <class T, Profile kProfile>
__global__ void __launch_bounds__(kRowKernelThreads, 2)
    sum_segments(const __grid_constant__ SummingJob job) {
  using Share = SegmentShare<T>;
  using Acc = Accumulator<T>;
  constexpr int64_t kPerBlock = kRowKernelThreads / Share::kThreads;
  const SegmentProblem& problem = job.problem;
  const Problem& loss = problem.loss;
  const int64_t all = loss.rows * job.per_row();
  for (int64_t start = blockIdx.x * kPerBlock; start < all; start += gridDim.x * kPerBlock) {
    // Threads past the end, or in an ignored row, only take part in the shuffles.
    const int64_t own = start + threadIdx.x / Share::kThreads, at = own < all ? own : all - 1;
    const int64_t row = at / job.per_row();
    const Offsets offsets = loss.layout.locate(row);
    const bool is_kept = own < all && read_label<Acc>(loss, offsets).kept();
    if (RowWarp::ballot(is_kept) == 0) continue;

    auto segment = static_cast<int32_t>(at - row * job.per_row());
    if (job.repeats) segment = segment_to_repeat(problem, offsets.position, segment);
    const int first = segment * kSegmentClasses, first_class = loss.extras.first_class + first;
    Share share(loss.logits.as<T>() + offsets.logits + first, first,
                is_kept ? loss.classes - first : 0);
    problem.left_out.for_each_within(offsets.position, first_class, kSegmentClasses,
                                     [&](int index) { share.leave_out(index); });
    if (job.repeats) share.leave_out_top(last_of_top<Acc>(problem, offsets.position), first);
    auto record = share.sum(tempered_formula<kProfile, Acc>(loss, offsets.position), first_class);
    if (!is_kept || Share::lane() != 0) continue;
    Acc* values = problem.partial<Acc>(offsets.position, segment);
    for_each_segment_value(loss, record, [&](Acc value) { *values++ = value; });
  }
}

constexpr int kSelectingThreads = Selection<float>::kLargestGroup;

struct SelectingBlock {
  static __device__ __forceinline__ int size() { return kSelectingThreads; }
  static __device__ __forceinline__ int rank() { return threadIdx.x; }
  static __device__ __forceinline__ void sync() { __syncthreads(); }
  static __device__ __forceinline__ bool any(bool own) { return __syncthreads_or(own) != 0; }
  static __device__ __forceinline__ int32_t increment(int32_t& counter) {
    return atomicAdd(&counter, 1);
  }
};

template <class T>
__global__ void __launch_bounds__(kSelectingThreads)
    select_top(const __grid_constant__ SegmentProblem problem) {
  __shared__ Selection<Accumulator<T>> selection;
  const SelectingBlock block;
  for (int64_t row = blockIdx.x; row < problem.loss.rows; row += gridDim.x) {
    TopK<Accumulator<T>, SelectingBlock>(problem, selection, block).template select<T>(row);
  }
}

template <class Acc>
__global__ void __launch_bounds__(kRowKernelThreads)
    merge_partials(const __grid_constant__ SegmentProblem problem) {
  if (RowWarp::row() < problem.loss.rows) merge_segments<Acc>(problem, RowWarp::row(), RowWarp{});
}

// It has the gradient's profile, so that both round the tanh of the row's max alike.
template <class T>
auto summing_kernel(const Problem& loss) -> void (*)(SummingJob) {
  if constexpr (sizeof(T) == 2) {
    if (profile_of(loss) == Profile::kCappedLogProbs)
      return sum_segments<T, Profile::kCappedLogProbs>;
  }
  return loss.extras.capped ? sum_segments<T, Profile::kFull> : sum_segments<T, Profile::kLogProbs>;
}

template <class T>
void launch_all(const SegmentProblem& problem, void* stream) {
  const int64_t rows = problem.loss.rows;
  const auto sum = [&](bool repeats) {
    const SummingJob job{problem, repeats};
    const int64_t threads = rows * job.per_row() * SegmentShare<T>::kThreads;
    if (threads == 0) return;
    launch_with(job, summing_kernel<T>(problem.loss),
                std::min(ceil_div<int64_t>(threads, kRowKernelThreads), kMostBlocks),
                kRowKernelThreads, stream);
  };
  if (!problem.has_partials) sum(false);
  if (problem.k > 0) {
    launch_with(problem, select_top<T>, std::min(rows, kMostBlocks), kSelectingThreads, stream);
    sum(true);
  }
  launch_with(problem, merge_partials<Accumulator<T>>, ceil_div<int64_t>(rows, kRowsPerBlock),
              kRowKernelThreads, stream);
}

}  // namespace

void run_segments(const SegmentProblem& problem, void* stream) {
  if (problem.loss.rows == 0) return;
  switch (problem.loss.logits.dtype) {
    case DType::kFloat16: return launch_all<Half>(problem, stream);
    case DType::kBFloat16: return launch_all<BFloat16>(problem, stream);
    case DType::kFloat32: return launch_all<float>(problem, stream);
    default: return launch_all<double>(problem, stream);
  }
}

}  // namespace xent::cuda
