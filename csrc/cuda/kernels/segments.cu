// A few threads sum each segment, so even one row can fill the GPU. A block then selects a row's
// top k and sums their segments again, and a warp merges the row's records.
#include "cuda/kernels/segments.h"

#include <algorithm>
#include <type_traits>

#include "cuda/device/row_warp.cuh"
#include "cuda/host/runtime.cuh"

namespace xent::cuda {
namespace {

constexpr int64_t kMostBlocks = 1 << 20;
// With 1024 a multiprocessor spills registers, and is 9% slower on an H100.
constexpr int kResidentThreads = 768;
// From here on the selecting blocks fill a GPU. Each then sums its own row, so that some load while
// others select. That saves 5% on the top 64 of 8192×128256 on an H100.
constexpr int64_t kRowsForOneKernel = 1024;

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
  static constexpr int kInWarp = kWarpSize / kThreads;  // segments

  static __device__ __forceinline__ int lane() { return threadIdx.x % kThreads; }

  // Element i has the class `start() + step_to(i)` of its segment. The second is a constant, which
  // needs no register.
  static __device__ __forceinline__ int start() { return lane() * kSize; }
  static __device__ constexpr int step_to(int i) {
    return i / kSize * kThreads * kSize + i % kSize;
  }

  // The row has `before` classes in front of the segment, and `length` from its start on.
  __device__ __forceinline__ SegmentShare(const T* segment, int before, int length) {
    const int offset = misalignment(segment);
    const T* own = segment + start();
    if (offset == 0 && length >= kSegmentClasses) {
      XENT_UNROLL
      for (int pack = 0; pack < kPacks; ++pack) {
        packs_[pack].load_aligned(own + step_to(pack * kSize));
      }
    } else if (before > 0 && length >= kSegmentClasses + kSize) {  // it reads a little to each side
      XENT_UNROLL
      for (int pack = 0; pack < kPacks; ++pack) {
        packs_[pack].load_shifted(own + step_to(pack * kSize), offset);
      }
    } else {
      const int left = length - start();
      XENT_UNROLL
      for (int pack = 0; pack < kPacks; ++pack) {
        T logits[kSize] = {};
        XENT_UNROLL
        for (int i = pack * kSize; i < (pack + 1) * kSize; ++i) {
          if (step_to(i) < left) logits[i % kSize] = own[step_to(i)];
          absent_ |= uint64_t{step_to(i) >= left} << i;
        }
        packs_[pack] = bit_cast<Pack<T>>(logits);
      }
    }
  }

  __device__ __forceinline__ void leave_out(int index) {
    const int pack = index / kSize;
    if (pack % kThreads == lane())
      absent_ |= uint64_t{1} << (pack / kThreads * kSize + index % kSize);
  }

  // `first` is the segment's first class.
  __device__ __forceinline__ void leave_out_top(Candidate<Acc> last, int first) {
    last.index -= first + start();
    XENT_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      const Pack<T> own[] = {packs_[pack]};
      if (Pack<T>::max(own) < last.logit) continue;
      XENT_UNROLL
      for (int i = pack * kSize; i < (pack + 1) * kSize; ++i) {
        absent_ |= uint64_t{!last.beats(Candidate<Acc>::of(logit(i), step_to(i)))} << i;
      }
    }
  }

  template <bool kForTop, class RowFormula>
  __device__ __forceinline__ auto sum(const RowFormula& formula, int first_class) {
    if (XENT_SELDOM(absent_ != 0)) erase_absent();
    const auto element_at = [&](int i) {
      return Element<Acc>{logit(i), 0, 1, Element<Acc>::floor_if(is_present(i))};
    };
    const auto class_of = [&](int i) { return first_class + start() + step_to(i); };
    // Both pass over a NaN.
    const Acc largest = sizeof(T) == 2 ? Math<Acc>::max(Pack<T>::max(packs_), -INFINITY)
                                       : largest_logit<kCount>(element_at);
    const WarpGroup group{kThreads - 1};
    if constexpr (kForTop) {
      return sum_segment<kCount>(formula, largest, element_at, nullptr, group);
    } else {
      return sum_segment<kCount>(formula, largest, element_at, class_of, group);
    }
  }

 private:
  __device__ __forceinline__ Acc logit(int i) const { return packs_[i / kSize][i % kSize]; }
  __device__ __forceinline__ bool is_present(int i) const { return (absent_ >> i & 1) == 0; }

  __device__ __forceinline__ void erase_absent() {
    XENT_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      if ((absent_ >> pack * kSize & ((1 << kSize) - 1)) == 0) continue;
      Acc logits[kSize];
      XENT_UNROLL
      for (int i = 0; i < kSize; ++i) {
        logits[i] = is_present(pack * kSize + i) ? packs_[pack][i] : -INFINITY;
      }
      packs_[pack] = Pack<T>::rounded(logits);
    }
  }

  Pack<T> packs_[kPacks];
  uint64_t absent_ = 0;
};

enum class LeftOut : uint8_t { kNone, kIds, kTop };

// A warp stores the partial records of the segments from `begin` to `end`, a few at a time and
// `step` apart. To leave out the top k, it counts through only the segments that hold them.
template <class T, Profile kProfile, LeftOut kLeftOut>
__device__ __forceinline__ void store_partials(const SegmentProblem& problem, const Offsets& row,
                                               int begin, int end, int step) {
  using Acc = Accumulator<T>;
  using Share = SegmentShare<T>;
  const Problem& loss = problem.loss;
  const auto formula = formula_of_row<kProfile, Acc>(loss, row.position);
  const T* logits = loss.logits.as<T>() + row.logits;
  const bool keeps_stats = kLeftOut == LeftOut::kIds && loss.extras.keeps_stats;
  Acc* partials = problem.partial<Acc>(row.position, 0);
  for (int at = begin; at < end; at += step) {
    // Threads past the end sum the last segment again, since they take part in the shuffles.
    int32_t segment = min(at + RowWarp::rank() / Share::kThreads, end - 1);
    if (kLeftOut == LeftOut::kTop) segment = segment_to_repeat(problem, row.position, segment);
    const int first = segment * kSegmentClasses, first_class = loss.extras.first_class + first;
    Share share(logits + first, first, loss.classes - first);
    if constexpr (kLeftOut == LeftOut::kTop) {
      share.leave_out_top(last_of_top<Acc>(problem, row.position), first);
    } else if constexpr (kLeftOut == LeftOut::kIds) {
      problem.left_out.for_each_within(row.position, first_class, kSegmentClasses,
                                       [&](int index) { share.leave_out(index); });
    }
    auto record = share.template sum<kLeftOut != LeftOut::kIds>(formula, first_class);
    if (Share::lane() != 0) continue;
    Acc* values = partials + segment * segment_values(keeps_stats);
    for_each_segment_value(keeps_stats, record, [&](Acc value) { *values++ = value; });
  }
}

// A warp takes a part of a row. That is long enough to hide the work of finding the row.
constexpr int kPartSegments = 64;

template <class T, Profile kProfile>
__global__ void __launch_bounds__(kRowKernelThreads, kResidentThreads / kRowKernelThreads)
    sum_segments(const __grid_constant__ SegmentProblem problem) {
  constexpr int kStep = SegmentShare<T>::kInWarp;
  const Problem& loss = problem.loss;
  const int parts = ceil_div(problem.segments(), kPartSegments);
  for (int64_t at = RowWarp::row(); at < loss.rows * parts; at += gridDim.x * kRowsPerBlock) {
    const Offsets row = loss.layout.locate(at / parts);
    if (!read_label<Accumulator<T>>(loss, row).kept()) continue;
    const int begin = at % parts * kPartSegments;
    const int end = min(begin + kPartSegments, problem.segments());
    if (problem.k > 0) {
      store_partials<T, kProfile, LeftOut::kNone>(problem, row, begin, end, kStep);
    } else {
      store_partials<T, kProfile, LeftOut::kIds>(problem, row, begin, end, kStep);
    }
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
  template <class T>
  static __device__ __forceinline__ void prefetch(const T* elements, int count) {
    constexpr int kLineBytes = 128;
    for (int i = 0; i < count; i += kLineBytes / sizeof(T)) prefetch_to_l2(elements + i);
  }
};

template <class T, Profile kProfile>
__global__ void __launch_bounds__(kSelectingThreads, kResidentThreads / kSelectingThreads)
    select_top(const __grid_constant__ SegmentProblem problem) {
  __shared__ Selection<Accumulator<T>> selection;
  const SelectingBlock block;
  constexpr int kStep = kSelectingThreads / SegmentShare<T>::kThreads;
  const int begin = threadIdx.x / kWarpSize * SegmentShare<T>::kInWarp;
  for (int64_t at = blockIdx.x; at < problem.loss.rows; at += gridDim.x) {
    const Offsets row = problem.loss.layout.locate(at);
    if (!problem.has_partials) {
      store_partials<T, kProfile, LeftOut::kNone>(problem, row, begin, problem.segments(), kStep);
    }
    block.sync();
    TopK<Accumulator<T>, SelectingBlock>(problem, selection, block).template select<T>(row);
    block.sync();
    store_partials<T, kProfile, LeftOut::kTop>(problem, row, begin, segments_to_repeat(problem),
                                               kStep);
  }
}

template <class Acc>
__global__ void __launch_bounds__(kRowKernelThreads)
    merge_partials(const __grid_constant__ SegmentProblem problem) {
  if (RowWarp::row() < problem.loss.rows) merge_segments<Acc>(problem, RowWarp::row(), RowWarp{});
}

template <class T, Profile kProfile>
void launch_as(SegmentProblem problem, void* stream) {
  const int64_t rows = problem.loss.rows;
  const int64_t warps = rows * ceil_div(problem.segments(), kPartSegments);
  if (!problem.has_partials && warps > 0 && (problem.k == 0 || rows < kRowsForOneKernel)) {
    launch_with(problem, sum_segments<T, kProfile>,
                std::min(ceil_div<int64_t>(warps, kRowsPerBlock), kMostBlocks), kRowKernelThreads,
                stream);
    problem.has_partials = true;
  }
  if (problem.k > 0) {
    launch_with(problem, select_top<T, kProfile>, std::min(rows, kMostBlocks), kSelectingThreads,
                stream);
  }
  launch_with(problem, merge_partials<Accumulator<T>>, ceil_div<int64_t>(rows, kRowsPerBlock),
              kRowKernelThreads, stream);
}

// It has the gradient's profile, so that both round the tanh of the row's max alike.
template <class T>
void launch_all(const SegmentProblem& problem, void* stream) {
  if constexpr (sizeof(T) == 2) {
    if (profile_of(problem.loss) == Profile::kCappedLogProbs)
      return launch_as<T, Profile::kCappedLogProbs>(problem, stream);
  }
  if (problem.loss.extras.capped) return launch_as<T, Profile::kFull>(problem, stream);
  launch_as<T, Profile::kLogProbs>(problem, stream);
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
