#include "cuda/kernels/tile_steps.h"

#include <algorithm>

#include "cuda/device/branchless_groups.cuh"
#include "cuda/device/row_warp.cuh"
#include "cuda/host/runtime.cuh"

namespace xent::cuda {
namespace {

constexpr int kCount = kPackSize<Half>;

// Each block reads every row's scale to choose float16's divisor, so it should take many rows.
constexpr int64_t kMostDividingBlocks = 512;

struct WholeBlock : BlockGroup {
  __device__ WholeBlock() : BlockGroup{{kRowsPerBlock - 1}} {}
  static __device__ __forceinline__ int size() { return kRowKernelThreads; }
  static __device__ __forceinline__ int rank() { return threadIdx.x; }
};

// A block takes a row.
template <class T>
__global__ void __launch_bounds__(kRowKernelThreads)
    narrow_rows(const __grid_constant__ NarrowingProblem problem) {
  constexpr int kLoadsInFlight = 3;
  constexpr int kStride = kRowKernelThreads * kCount;
  const NarrowedRow row(problem, blockIdx.x);
  float* logits = problem.tile + int64_t{blockIdx.x} * problem.pitch;
  T* gradient = reinterpret_cast<T*>(logits);
  for (int start = 0; start < problem.pitch; start += kLoadsInFlight * kStride) {
    const int first = start + threadIdx.x * kCount;
    Pack<float, kCount> packs[kLoadsInFlight];
    XENT_UNROLL
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int at = first + load * kStride;
      if (at < problem.pitch) packs[load].load_aligned(logits + at);
    }
    __syncthreads();  // the stores land on logits that other threads load
    XENT_UNROLL
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int at = first + load * kStride;
      if (at >= problem.pitch) break;
      float values[kCount];
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = packs[load][i];
      row.differentiate(at, values);
      Pack<T>::rounded(values).store_aligned(gradient + at);
    }
  }
  __syncthreads();
  row.finish(gradient, WholeBlock{});
}

// A warp takes a row at a time.
template <class T>
__global__ void __launch_bounds__(kRowKernelThreads)
    scale_rows(const __grid_constant__ InputScaling scaling) {
  const float divisor = scaling.choose_divisor(WholeBlock{});
  if (blockIdx.x == 0 && threadIdx.x == 0) scaling.write_divisors(divisor);
  const int64_t step = int64_t{gridDim.x} * kRowsPerBlock;
  for (int64_t row = RowWarp::row(); scaling.columns > 0 && row < scaling.result_rows;
       row += step) {
    const float factor = scaling.factor(row, divisor);
    T* __restrict__ result = static_cast<T*>(scaling.result) + row * scaling.columns;
    if (scaling.input == nullptr) {
      if (RowWarp::rank() == 0) InputScaling::write_parts(result, factor);
      continue;
    }
    const T* __restrict__ input = static_cast<const T*>(scaling.input) + row * scaling.columns;
#pragma unroll 4
    for (int at = RowWarp::rank() * kCount; at < scaling.columns; at += kWarpSize * kCount) {
      Pack<T> pack{};
      if (factor != 0) pack.load(input + at);
      float values[kCount];
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = factor * pack[i];
      // Not a streaming store, since the next GEMM reads this many times.
      *reinterpret_cast<uint4*>(result + at) = bit_cast<uint4>(Pack<T>::rounded(values).words);
    }
  }
}

}  // namespace

void narrow_gradient(const NarrowingProblem& problem, void* stream) {
  if (problem.loss.rows == 0) return;
  const auto kernel = problem.dtype == DType::kFloat16 ? narrow_rows<Half> : narrow_rows<BFloat16>;
  launch_with(problem, kernel, static_cast<unsigned>(problem.loss.rows), kRowKernelThreads, stream);
}

void scale_input(const InputScaling& scaling, void* stream) {
  auto blocks = std::max<int64_t>(ceil_div<int64_t>(scaling.result_rows, kRowsPerBlock), 1);
  if (scaling.divisors != nullptr) blocks = std::min(blocks, kMostDividingBlocks);
  const auto kernel = scaling.dtype == DType::kFloat16 ? scale_rows<Half> : scale_rows<BFloat16>;
  launch_with(scaling, kernel, static_cast<unsigned>(blocks), kRowKernelThreads, stream);
}

}  // namespace xent::cuda
