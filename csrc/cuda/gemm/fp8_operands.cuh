// The kernels that prepare the FP8 GEMM's operands and scales, and the bias's product.
#pragma once

#include "core/gemm/tail_product.h"
#include "cuda/device/hopper_ptx.cuh"
#include "cuda/device/row_warp.cuh"

namespace xent::cuda {

// A block transposes 192 rows by 192 hidden units. A warp takes 64 by 32, and a thread 16 by 4, so
// that both loads and stores come in runs of 64 bytes.
constexpr int kTransposingWarpsAcross = gemm::kTileColumns / 32;
constexpr int kTransposingWarps = gemm::kTileClasses / 64 * kTransposingWarpsAcross;

class TransposedPatch {
 public:
  static constexpr int kRows = 16;
  static constexpr int kUnits = 4;

  __device__ __forceinline__ explicit TransposedPatch(const gemm::Fp8Operand& operand)
      : operand_(operand) {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    first_place_ =
        row_block() * gemm::kTileClasses + warp / kTransposingWarpsAcross * 64 + lane / 8 * kRows;
    first_unit_ = column_tile() * gemm::kTileColumns + warp % kTransposingWarpsAcross * 32 +
                  lane % 8 * kUnits;
  }

  __device__ __forceinline__ int row_block() const { return blockIdx.x / operand_.column_tiles(); }
  __device__ __forceinline__ int column_tile() const {
    return blockIdx.x % operand_.column_tiles();
  }

  // The operand's rows land in the order of `column_at<kSpan>`.
  template <int kSpan>
  __device__ __forceinline__ int row(int i) const {
    return gemm::column_at<kSpan>(first_place_) + gemm::column_at<kSpan>(i);
  }

  template <int kSpan>
  __device__ __forceinline__ void load() {
    XENT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const int64_t own = row<kSpan>(i);
      const auto* from =
          reinterpret_cast<const uint2*>(operand_.matrix + own * operand_.hidden + first_unit_);
      pairs_[i] = own < operand_.length && first_unit_ < operand_.hidden ? __ldg(from) : uint2{};
    }
  }

  __device__ __forceinline__ float largest_magnitude() const {
    constexpr uint32_t kMagnitudes = 0x7fff7fff;
    uint32_t pair = 0;
    XENT_UNROLL
    for (const uint2 two : pairs_) {
      pair = max_of_pairs<BFloat16>(
          pair, max_of_pairs<BFloat16>(two.x & kMagnitudes, two.y & kMagnitudes));
    }
    return fmaxf(from_pair<BFloat16>(pair, 0), from_pair<BFloat16>(pair, 1));
  }

  // Stores `scaled(i, value)` for each value of row i.
  template <class Scaled>
  __device__ __forceinline__ void store(const Scaled& scaled) const {
    if (first_place_ >= operand_.pitch || first_unit_ >= operand_.rows()) return;
    XENT_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      const auto at = [&](int i) {
        return scaled(i, from_pair<BFloat16>(unit < 2 ? pairs_[i].x : pairs_[i].y, unit % 2));
      };
      uint32_t words[4];
      XENT_UNROLL
      for (int i = 0; i < kRows; i += 4)
        words[i / 4] = round_to_e4m3(at(i), at(i + 1), at(i + 2), at(i + 3));
      *reinterpret_cast<uint4*>(operand_.bytes_of(first_unit_ + unit) + first_place_) =
          bit_cast<uint4>(words);
    }
  }

 private:
  const gemm::Fp8Operand& operand_;
  int first_place_;
  int first_unit_;
  uint2 pairs_[kRows];
};

__global__ void __launch_bounds__(kTransposingWarps* kWarpSize, 2)
    transpose_weight(const __grid_constant__ gemm::WeightOperand weight) {
  __shared__ float of_warps[kTransposingWarps];
  TransposedPatch patch(weight);
  patch.load<gemm::kClassSpan>();
  const float of_warp = RowWarp{}.max(patch.largest_magnitude());
  if (RowWarp::rank() == 0) of_warps[threadIdx.x / kWarpSize] = of_warp;
  __syncthreads();
  const float largest = RowWarp{}.max(of_warps[RowWarp::rank() % kTransposingWarps]);
  const float factor =
      weight.scale_block(patch.row_block(), patch.column_tile(), largest, threadIdx.x == 0);
  patch.store([&](int, float value) { return value * factor; });
}

__global__ void __launch_bounds__(kRowKernelThreads)
    scale_tokens(const __grid_constant__ gemm::WeightProduct product) {
  const int64_t token = RowWarp::row();
  if (token >= product.tail.rows) return;
  float largest = 0;
#pragma unroll 4
  for (int unit = RowWarp::rank() * kBFloat16PackSize; unit < product.hidden;
       unit += kWarpSize * kBFloat16PackSize) {
    BFloat16Pack pack;
    pack.load_aligned(product.input.matrix + token * product.hidden + unit);
    XENT_UNROLL
    for (int i = 0; i < kBFloat16PackSize; ++i) largest = fmaxf(fabsf(pack[i]), largest);
  }
  largest = RowWarp{}.max(largest);
  if (RowWarp::rank() != 0) return;
  product.tokens[token] =
      gemm::TokenScale::of(product.row_scales[token], product.tail.of_rows[token], largest);
}

__global__ void __launch_bounds__(kTransposingWarps* kWarpSize)
    transpose_input(const __grid_constant__ gemm::WeightProduct product) {
  TransposedPatch patch(product.input);
  patch.load<gemm::kOperandSpan>();
  float factors[TransposedPatch::kRows];
  XENT_UNROLL
  for (int i = 0; i < TransposedPatch::kRows; ++i) {
    const int token = patch.row<gemm::kOperandSpan>(i);
    factors[i] = token < product.tail.rows ? product.tokens[token].factor : 0;
  }
  patch.store([&](int i, float value) { return add_term(0.0F, factors[i], value); });
}

// A warp takes a chunk of a class tile.
__global__ void __launch_bounds__(kRowKernelThreads)
    choose_biases(const __grid_constant__ gemm::WeightProduct product) {
  const int class_tiles = product.tail.class_tiles();
  const int64_t chunk = RowWarp::row() / class_tiles;
  if (chunk < product.chunks())
    product.choose_biases(RowWarp::row() % class_tiles, chunk, RowWarp{});
}

// A block takes a class tile, and this many of its rows at a time.
constexpr int kBiasRows = 32;
constexpr int kBiasThreadsInRow = gemm::kTileClasses / kPackBytes;

__global__ void __launch_bounds__(kBiasRows* kBiasThreadsInRow)
    sum_tail_over_tokens(const __grid_constant__ gemm::BiasProduct product) {
  __shared__ float of_rows[kBiasRows][gemm::kTileClasses];
  const gemm::Tail& tail = product.tail;
  const int first_row = threadIdx.x / kBiasThreadsInRow;
  const int within = threadIdx.x % kBiasThreadsInRow * kPackBytes;
  const int first_place = blockIdx.x * gemm::kTileClasses;
  float sums[kPackBytes] = {};
#pragma unroll 4
  for (int row = first_row; row < tail.rows; row += kBiasRows) {
    const uint4 bytes = *reinterpret_cast<const uint4*>(tail.bytes_of(row) + first_place + within);
    const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
    const float factor = product.factor(row, blockIdx.x);
    XENT_UNROLL
    for (int i = 0; i < kPackBytes; ++i) sums[i] += factor * widen_e5m2(words[i / 4], i % 4);
  }
  XENT_UNROLL
  for (int i = 0; i < kPackBytes; ++i) of_rows[first_row][within + i] = sums[i];
  __syncthreads();
  const int64_t index = gemm::class_at(first_place + threadIdx.x);
  if (threadIdx.x >= gemm::kTileClasses || index >= tail.classes) return;
  float sum = 0;
  for (const auto& of_row : of_rows) sum += of_row[threadIdx.x];
  product.sums[index * product.columns] += sum;
}

}  // namespace xent::cuda
