// A warp adds up some rows of a matrix, over 256 of their columns. Its lanes first read 32 entries
// at once, and then share them out.
#include "cuda/kernels/sparse.h"

#include <algorithm>

#include "cuda/device/row_warp.cuh"
#include "cuda/host/runtime.cuh"

namespace xent::cuda {
namespace {

constexpr int kWarpColumns = kWarpSize * kBFloat16PackSize;
// Most slots are empty, and sort last. So the warps of a small grid go on until they reach those.
constexpr int kMostSortedBlocks = 2048;

XENT_INLINE int parts_of(int hidden) { return ceil_div(hidden, kWarpColumns); }

// A lane's columns of one sum.
class RowSum {
 public:
  __device__ __forceinline__ RowSum(int hidden, int part)
      : hidden_(hidden), column_(part * kWarpColumns + RowWarp::rank() * kBFloat16PackSize) {}

  // Each of the `lanes` holds a row of the matrix, and its factor.
  __device__ __forceinline__ void add_rows(const BFloat16* matrix, uint32_t lanes, int row,
                                           float factor) {
    constexpr int kLoadsInFlight = 4;
    while (lanes != 0) {
      BFloat16Pack packs[kLoadsInFlight] = {};
      float factors[kLoadsInFlight] = {};
      XENT_UNROLL
      for (int load = 0; load < kLoadsInFlight; ++load, lanes &= lanes - 1) {
        if (lanes == 0) break;
        const int64_t own = __shfl_sync(~0U, row, __ffs(lanes) - 1);
        factors[load] = __shfl_sync(~0U, factor, __ffs(lanes) - 1);
        if (is_inside()) packs[load].load_aligned(matrix + own * hidden_ + column_);
      }
      XENT_UNROLL
      for (int load = 0; load < kLoadsInFlight; ++load) {
        XENT_UNROLL
        for (int i = 0; i < kBFloat16PackSize; ++i) values_[i] += factors[load] * packs[load][i];
      }
    }
  }

  template <class T>
  __device__ __forceinline__ Pack<T, kBFloat16PackSize> read(const T* matrix, int64_t row) const {
    Pack<T, kBFloat16PackSize> pack{};
    if (is_inside()) pack.load_aligned(matrix + row * hidden_ + column_);
    return pack;
  }

  template <class T>
  __device__ __forceinline__ void add(const Pack<T, kBFloat16PackSize>& pack) {
    XENT_UNROLL
    for (int i = 0; i < kBFloat16PackSize; ++i) values_[i] += pack[i];
  }

  template <class T>
  __device__ __forceinline__ void store(T* matrix, int64_t row) const {
    if (!is_inside()) return;
    struct Vectors {
      uint4 each[Pack<T, kBFloat16PackSize>::kVectors];
    };
    *reinterpret_cast<Vectors*>(matrix + row * hidden_ + column_) =
        bit_cast<Vectors>(Pack<T, kBFloat16PackSize>::rounded(values_));
  }

 private:
  __device__ __forceinline__ bool is_inside() const { return column_ < hidden_; }

  int hidden_;
  int column_;
  float values_[kBFloat16PackSize] = {};
};

__global__ void __launch_bounds__(kRowKernelThreads)
    add_to_input(const __grid_constant__ SparseInputGradient problem) {
  const SparseRows& entries = problem.entries;
  const int64_t row = RowWarp::row() / parts_of(problem.hidden);
  if (row >= entries.rows) return;
  RowSum sum(problem.hidden, RowWarp::row() % parts_of(problem.hidden));
  const auto earlier = sum.read(problem.sums, row);
  for (int first = 0; first < entries.slots; first += kWarpSize) {
    const int64_t slot = row * entries.slots + first + RowWarp::rank();
    const int id = first + RowWarp::rank() < entries.slots ? entries.ids[slot] : entries.classes;
    const bool is_filled = id < entries.classes;
    sum.add_rows(problem.linear_weight, RowWarp::ballot(is_filled), id,
                 is_filled ? entries.values[slot] : 0);
  }
  sum.add(earlier);
  sum.store(problem.sums, row);
}

// Adds the entries of class `id` among the `count` sorted ones from `first` on, and returns how
// many they are.
__device__ __forceinline__ int add_sorted(const SparseWeightGradient& problem, int id,
                                          int64_t first, int count, RowSum& sum) {
  const int64_t at = first + RowWarp::rank();
  const bool is_inside = RowWarp::rank() < count && at < problem.entries.size();
  const int64_t slot = is_inside ? problem.order[at] : 0;
  const bool is_own = is_inside && problem.entries.ids[at] == id;
  const int row = static_cast<uint32_t>(slot) / problem.entries.slots;
  const uint32_t lanes = RowWarp::ballot(is_own);
  sum.add_rows(problem.input, lanes, row,
               is_own ? problem.entries.values[slot] * problem.row_scales[row] : 0);
  return __popc(lanes);
}

// Whether class `id`, which is not above the one at `first`, fills the chunk from there on.
__device__ __forceinline__ bool fills_chunk(const SparseRows& entries, int id, int64_t first) {
  const int64_t last = first + kSparseChunk - 1;
  return first % kSparseChunk == 0 && last < entries.size() && entries.ids[last] == id;
}

// Calls `visit(at, id, part)` for this warp's share of every `stride`th filled slot.
template <class Visit>
__device__ __forceinline__ void for_each_sorted(const SparseWeightGradient& problem, int stride,
                                                const Visit& visit) {
  const unsigned parts = parts_of(problem.hidden), warps = gridDim.x * kRowsPerBlock;
  const auto warp = static_cast<unsigned>(RowWarp::row());
  if (warp >= warps - warps % parts) return;
  for (int64_t at = warp / parts * stride; at < problem.entries.size();
       at += warps / parts * stride) {
    const int id = problem.entries.ids[at];
    if (id >= problem.entries.classes) return;
    visit(at, id, warp % parts);
  }
}

__global__ void __launch_bounds__(kRowKernelThreads)
    sum_chunks(const __grid_constant__ SparseWeightGradient problem) {
  for_each_sorted(problem, kSparseChunk, [&](int64_t first, int id, int part) {
    if (!fills_chunk(problem.entries, id, first)) return;
    RowSum sum(problem.hidden, part);
    for (int done = 0; done < kSparseChunk; done += kWarpSize) {
      add_sorted(problem, id, first + done, kWarpSize, sum);
    }
    sum.store(problem.chunk_sums, first / kSparseChunk);
  });
}

// The warp at a class's first entry adds them all.
template <class T>
__global__ void __launch_bounds__(kRowKernelThreads)
    add_to_weight(const __grid_constant__ SparseWeightGradient problem) {
  for_each_sorted(problem, 1, [&](int64_t at, int id, int part) {
    if (at > 0 && problem.entries.ids[at - 1] == id) return;
    RowSum sum(problem.hidden, part);
    const auto earlier = sum.read(problem.sums.as<T>(), id);
    for (bool goes_on = true; goes_on;) {
      for (; fills_chunk(problem.entries, id, at); at += kSparseChunk) {
        sum.add(sum.read(problem.chunk_sums, at / kSparseChunk));
      }
      const int count = min(kWarpSize, kSparseChunk - static_cast<int>(at % kSparseChunk));
      goes_on = add_sorted(problem, id, at, count, sum) == count;
      at += count;
    }
    sum.add(earlier);
    sum.store(problem.sums.as<T>(), id);
  });
}

}  // namespace

void add_sparse(const SparseInputGradient& problem, void* stream) {
  const int64_t warps = int64_t{problem.entries.rows} * parts_of(problem.hidden);
  if (warps == 0) return;
  launch_with(problem, add_to_input, ceil_div<int64_t>(warps, kRowsPerBlock), kRowKernelThreads,
              stream);
}

void add_sparse(const SparseWeightGradient& problem, void* stream) {
  const auto launch = [&](void (*kernel)(SparseWeightGradient), int64_t places) {
    const int parts = parts_of(problem.hidden);
    const int64_t blocks = std::min<int64_t>(ceil_div<int64_t>(places * parts, kRowsPerBlock),
                                             std::max(kMostSortedBlocks, parts));
    if (blocks > 0) launch_with(problem, kernel, blocks, kRowKernelThreads, stream);
  };
  launch(sum_chunks, problem.entries.size() / kSparseChunk);
  launch(problem.sums.dtype == DType::kFloat32 ? add_to_weight<float> : add_to_weight<BFloat16>,
         problem.entries.size());
}

}  // namespace xent::cuda
