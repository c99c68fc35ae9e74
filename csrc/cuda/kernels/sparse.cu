// For a logit, a warp takes a dot product. For a gradient, it adds up some rows of a matrix over
// 256 of their columns. Its lanes first read 32 entries at once, and then share them out.
#include "cuda/kernels/sparse.h"

#include <algorithm>

#include "cuda/device/columns.cuh"
#include "cuda/device/row_warp.cuh"
#include "cuda/host/runtime.cuh"

namespace xent::cuda {
namespace {

constexpr int kWarpColumns = kWarpSize * kLaneColumns;
// Most slots are empty, and sort last. So the warps of a small grid go on until they reach those.
constexpr int kMostSortedBlocks = 2048;

XENT_INLINE int parts_of(int hidden) { return ceil_div(hidden, kWarpColumns); }

template <bool kPacked>
constexpr int kLoadsInFlight = kPacked ? 4 : 2;

// The order of its sum depends on the hidden size alone.
template <class T, bool kPacked>
__global__ void __launch_bounds__(kRowKernelThreads)
    dot_products(const __grid_constant__ SparseLogits problem) {
  const SparseRows& entries = problem.entries;
  const int64_t slot = RowWarp::row();
  const int id = slot < entries.size() ? entries.ids[slot] : entries.classes;
  if (id >= entries.classes) return;
  const int row = static_cast<uint32_t>(slot) / entries.slots;
  Accumulator<T> sum = 0;
#pragma unroll(kLoadsInFlight<kPacked>)
  for (int at = RowWarp::rank() * kLaneColumns; at < problem.hidden; at += kWarpColumns) {
    const Columns<T, kPacked> columns{at, problem.hidden};
    const auto input = columns.load(problem.input, row);
    const auto weight = columns.load(problem.linear_weight, id);
    XENT_UNROLL
    for (int i = 0; i < kLaneColumns; ++i) sum += input[i] * weight[i];
  }
  RowWarp{}.sum(sum);
  if (RowWarp::rank() != 0) return;
  if (problem.bias.data != nullptr) sum += read_rounded<T>(problem.bias, id, 0);
  entries.values.as<Accumulator<T>>()[slot] = sum;
}

// A lane's columns of one sum.
template <class T, bool kPacked>
class RowSum {
 public:
  using Acc = Accumulator<T>;

  __device__ __forceinline__ RowSum(int hidden, int part)
      : columns_{part * kWarpColumns + RowWarp::rank() * kLaneColumns, hidden} {}

  // Each of the `lanes` holds a row of the matrix, and its factor.
  __device__ __forceinline__ void add_rows(const Matrix& matrix, uint32_t lanes, int row,
                                           Acc factor) {
    constexpr int kLoads = kLoadsInFlight<kPacked>;
    while (lanes != 0) {
      Pack<T, kLaneColumns> packs[kLoads] = {};
      Acc factors[kLoads] = {};
      XENT_UNROLL
      for (int load = 0; load < kLoads; ++load, lanes &= lanes - 1) {
        if (lanes == 0) break;
        const int own = __shfl_sync(~0U, row, __ffs(lanes) - 1);
        factors[load] = __shfl_sync(~0U, factor, __ffs(lanes) - 1);
        packs[load] = columns_.load(matrix, own);
      }
      XENT_UNROLL
      for (int load = 0; load < kLoads; ++load) {
        XENT_UNROLL
        for (int i = 0; i < kLaneColumns; ++i) values_[i] += factors[load] * packs[load][i];
      }
    }
  }

  __device__ __forceinline__ Pack<Acc, kLaneColumns> read(const Matrix& sums, int64_t row) const {
    return columns_.load_sums(sums, row);
  }

  __device__ __forceinline__ void add(const Pack<Acc, kLaneColumns>& pack) {
    XENT_UNROLL
    for (int i = 0; i < kLaneColumns; ++i) values_[i] += pack[i];
  }

  __device__ __forceinline__ void store(const Matrix& sums, int64_t row) const {
    columns_.store(sums, row, values_);
  }

 private:
  Columns<T, kPacked> columns_;
  Acc values_[kLaneColumns] = {};
};

template <class T, bool kPacked>
__global__ void __launch_bounds__(kRowKernelThreads)
    add_to_input(const __grid_constant__ SparseInputGradient problem) {
  const SparseRows& entries = problem.entries;
  const int64_t row = RowWarp::row() / parts_of(problem.hidden);
  if (row >= entries.rows) return;
  RowSum<T, kPacked> sum(problem.hidden, RowWarp::row() % parts_of(problem.hidden));
  const auto earlier = sum.read(problem.sums, row);
  for (int first = 0; first < entries.slots; first += kWarpSize) {
    const int64_t slot = row * entries.slots + first + RowWarp::rank();
    const int id = first + RowWarp::rank() < entries.slots ? entries.ids[slot] : entries.classes;
    const bool is_filled = id < entries.classes;
    sum.add_rows(problem.linear_weight, RowWarp::ballot(is_filled), id,
                 is_filled ? entries.values.as<Accumulator<T>>()[slot] : 0);
  }
  sum.add(earlier);
  sum.store(problem.sums, row);
}

// Adds the entries of class `id` among the `count` sorted ones from `first` on, and returns how
// many they are.
template <class Sum>
__device__ __forceinline__ int add_sorted(const SparseWeightGradient& problem, int id,
                                          int64_t first, int count, Sum& sum) {
  const int64_t at = first + RowWarp::rank();
  const bool is_inside = RowWarp::rank() < count && at < problem.entries.size();
  const int64_t slot = is_inside ? problem.order[at] : 0;
  const bool is_own = is_inside && problem.entries.ids[at] == id;
  const int row = static_cast<uint32_t>(slot) / problem.entries.slots;
  const uint32_t lanes = RowWarp::ballot(is_own);
  sum.add_rows(problem.input, lanes, row,
               is_own ? problem.factor<typename Sum::Acc>(slot, row) : 0);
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

template <class T, bool kPacked>
__global__ void __launch_bounds__(kRowKernelThreads)
    sum_chunks(const __grid_constant__ SparseWeightGradient problem) {
  for_each_sorted(problem, kSparseChunk, [&](int64_t first, int id, int part) {
    if (!fills_chunk(problem.entries, id, first)) return;
    RowSum<T, kPacked> sum(problem.hidden, part);
    for (int done = 0; done < kSparseChunk; done += kWarpSize) {
      add_sorted(problem, id, first + done, kWarpSize, sum);
    }
    sum.store(problem.chunk_sums, first / kSparseChunk);
  });
}

// The warp at a class's first entry adds them all.
template <class T, bool kPacked>
__global__ void __launch_bounds__(kRowKernelThreads)
    add_to_weight(const __grid_constant__ SparseWeightGradient problem) {
  for_each_sorted(problem, 1, [&](int64_t at, int id, int part) {
    if (at > 0 && problem.entries.ids[at - 1] == id) return;
    RowSum<T, kPacked> sum(problem.hidden, part);
    const auto earlier = sum.read(problem.sums, id);
    for (bool goes_on = true; goes_on;) {
      for (; fills_chunk(problem.entries, id, at); at += kSparseChunk) {
        sum.add(sum.read(problem.chunk_sums, at / kSparseChunk));
      }
      const int count = min(kWarpSize, kSparseChunk - static_cast<int>(at % kSparseChunk));
      goes_on = add_sorted(problem, id, at, count, sum) == count;
      at += count;
    }
    sum.add(earlier);
    sum.store(problem.sums, id);
  });
}

template <class T, bool kPacked>
void launch(const SparseLogits& problem, void* stream) {
  launch_with(problem, dot_products<T, kPacked>,
              ceil_div<int64_t>(problem.entries.size(), kRowsPerBlock), kRowKernelThreads, stream);
}

template <class T, bool kPacked>
void launch(const SparseInputGradient& problem, void* stream) {
  const int64_t warps = int64_t{problem.entries.rows} * parts_of(problem.hidden);
  if (warps == 0) return;
  launch_with(problem, add_to_input<T, kPacked>, ceil_div<int64_t>(warps, kRowsPerBlock),
              kRowKernelThreads, stream);
}

template <class T, bool kPacked>
void launch(const SparseWeightGradient& problem, void* stream) {
  const auto on_places = [&](void (*kernel)(SparseWeightGradient), int64_t places) {
    const int parts = parts_of(problem.hidden);
    const int64_t blocks = std::min<int64_t>(ceil_div<int64_t>(places * parts, kRowsPerBlock),
                                             std::max(kMostSortedBlocks, parts));
    if (blocks > 0) launch_with(problem, kernel, blocks, kRowKernelThreads, stream);
  };
  on_places(sum_chunks<T, kPacked>, problem.entries.size() / kSparseChunk);
  on_places(add_to_weight<T, kPacked>, problem.entries.size());
}

bool is_packed_operand(const Matrix& matrix, DType dtype) {
  return matrix.is_packed && matrix.dtype == dtype;
}

bool are_packed_sums(const Matrix& sums, DType dtype) {
  return is_packed_operand(sums, dtype) || is_packed_operand(sums, accumulator_of(dtype));
}

template <class T, class Product>
void launch_in(const Product& problem, bool is_packed, void* stream) {
  is_packed ? launch<T, true>(problem, stream) : launch<T, false>(problem, stream);
}

template <class Product>
void dispatch(const Product& problem, bool is_packed, void* stream) {
  if (problem.entries.size() == 0) return;
  switch (problem.dtype) {
    case DType::kFloat16: return launch_in<Half>(problem, is_packed, stream);
    case DType::kBFloat16: return launch_in<BFloat16>(problem, is_packed, stream);
    case DType::kFloat32: return launch_in<float>(problem, is_packed, stream);
    default: return launch<double, false>(problem, stream);
  }
}

}  // namespace

void multiply_sparse(const SparseLogits& problem, void* stream) {
  const bool is_packed = is_packed_operand(problem.input, problem.dtype) &&
                         is_packed_operand(problem.linear_weight, problem.dtype);
  dispatch(problem, is_packed, stream);
}

void multiply_sparse(const SparseInputGradient& problem, void* stream) {
  const bool is_packed = is_packed_operand(problem.linear_weight, problem.dtype) &&
                         are_packed_sums(problem.sums, problem.dtype);
  dispatch(problem, is_packed, stream);
}

void multiply_sparse(const SparseWeightGradient& problem, void* stream) {
  const bool is_packed = is_packed_operand(problem.input, problem.dtype) &&
                         are_packed_sums(problem.sums, problem.dtype) &&
                         are_packed_sums(problem.chunk_sums, problem.dtype);
  dispatch(problem, is_packed, stream);
}

}  // namespace xent::cuda
