// The FP8 GEMM's loops over the summed axis, for the input's gradient and for the weight's.
//
// `load` brings a step's part of the tail and its scales into a stage. `multiply` adds a tile's
// steps to a consumer's totals. `row_of` says where those belong.
#pragma once

#include "cuda/gemm/fp8_kernel.cuh"

namespace xent::cuda {

constexpr int kWgmmasInStep = gemm::kFp8Depth / kWgmmaFp8Depth;

// It sums over classes. A row has one scale in a class tile, so wgmma reads the bytes as they lie,
// and each class tile's sums are added to the totals.
struct InputLoop {
  using Product = gemm::InputProduct;
  static constexpr bool kTakesTurns = true;  // at the tensor cores
  static constexpr int kScaleBytes = sizeof(Fp8Shared::Scales::exponents);
  static constexpr int kLeastSteps = gemm::kTailPitchMultiple / gemm::kFp8Depth;

  static __device__ __forceinline__ int row_of(int warp_row, int half) {
    return warp_row + threadIdx.x % kWarpSize / 4 + 8 * half;
  }

  static __device__ __forceinline__ void load(const Fp8Job<Product>& job, Fp8Shared& shared,
                                              int stage, int first_row, int depth) {
    const gemm::Tail& tail = job.product.tail;
    const int class_tile = min(depth / gemm::kTileClasses, tail.class_tiles() - 1);
    tma_load(shared.stages[stage].tail, job.tail, first_row, depth, shared.full[stage]);
    bulk_load(shared.scales[stage].exponents, tail.exponents_of(class_tile) + first_row,
              kScaleBytes, shared.full[stage]);
  }

  static __device__ __forceinline__ void multiply(const Fp8Job<Product>& job, Fp8Shared& shared,
                                                  const Fp8Tile& tile, int warp, Fp8Step& step,
                                                  Totals& totals) {
    const gemm::Tail& tail = job.product.tail;
    const int consumer = warp / kWarpgroupWarps;
    const int own_row = row_of(warp * kWarpRows, 0);
    const gemm::TailRow upper = tail.of_rows[min(tile.first_row + own_row, tail.rows - 1)];
    const gemm::TailRow lower = tail.of_rows[min(tile.first_row + own_row + 8, tail.rows - 1)];
    const float* weight_scales =
        job.product.weight.scales_of(tile.column_tile) + tile.first_step / kLeastSteps * 2;
    float sums[Totals::kCount];

    const auto issue = [&](Fp8Step at, int first, int end, bool starts) {
      const Fp8Shared::Stage& stage = shared.stages[at.stage];
      const uint64_t left = wgmma_descriptor(stage.tail[consumer * kWgmmaRows]);
      const uint64_t right = wgmma_descriptor(stage.operand);
      wgmma_fence();
      XENT_UNROLL
      for (int k = first; k < end; ++k) {
        wgmma_fp8(sums, advance_descriptor(left, k * kWgmmaFp8Depth),
                  advance_descriptor(right, k * kWgmmaFp8Depth), !starts || k > first);
      }
      wgmma_commit();
    };
    // A class tile is a step and a half. Its exponents come with the later of its two steps.
    const auto take_class_tile = [&](Fp8Step earlier, Fp8Step later, bool is_second) {
      const float of_weight = __ldg(weight_scales++);
      if (!is_second) earlier.wait(shared);
      later.wait(shared);
      wait_for_turn(consumer);
      issue(earlier, is_second ? kWgmmasInStep / 2 : 0, kWgmmasInStep, true);
      issue(later, 0, is_second ? kWgmmasInStep : kWgmmasInStep / 2, false);
      pass_turn(consumer);
      const float* exponents = shared.scales[later.stage].exponents + own_row;
      const float upper_scale = upper.of_tile(exponents[0]) * of_weight;
      const float lower_scale = lower.of_tile(exponents[8]) * of_weight;
      wgmma_wait<1>();
      earlier.release(shared);
      wgmma_wait<0>();
      if (is_second) later.release(shared);
      totals.add(sums, upper_scale, lower_scale);
    };

    XENT_NO_UNROLL
    for (int number = tile.first_step; number < tile.end_step; number += kLeastSteps) {
      const Fp8Step middle = step.next(), last = middle.next();
      take_class_tile(step, middle, false);
      take_class_tile(middle, last, true);
      step = last.next();
    }
  }
};

// It sums over tokens. FP8 wgmma cannot transpose, and each token's bytes have their own power of
// two. So they pass through registers, which mends both.
struct WeightLoop {
  using Product = gemm::WeightProduct;
  static constexpr bool kTakesTurns = false;  // turns were no faster on an H100
  static constexpr int kScaleBytes = sizeof(Fp8Shared::Scales::biases);
  static constexpr int kLeastSteps = gemm::kChunkTokens / gemm::kFp8Depth;
  static constexpr int kNarrowColumns = 64;

  static __device__ __forceinline__ int row_of(int warp_row, int half) {
    return gemm::class_at(warp_row + threadIdx.x % kWarpSize / 4 * 2 + half);
  }

  static __device__ __forceinline__ int class_tile_of(const Product& product, int first_row,
                                                      int consumer) {
    const int class_tile = (first_row + consumer * kWgmmaRows) / gemm::kTileClasses;
    return min(class_tile, product.tail.class_tiles() - 1);
  }

  static __device__ __forceinline__ void load(const Fp8Job<Product>& job, Fp8Shared& shared,
                                              int stage, int first_row, int depth) {
    const Product& product = job.product;
    tma_load(shared.stages[stage].tail, job.tail, depth, first_row, shared.full[stage]);
    XENT_UNROLL
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const int64_t line =
          int64_t{class_tile_of(product, first_row, consumer)} * product.input.pitch;
      bulk_load(shared.scales[stage].biases[consumer], product.biases + line + depth,
                gemm::kFp8Depth, shared.full[stage]);
    }
  }

  // Reads wgmma `k`'s left operand. Of each 8 tokens, ldmatrix gives a thread 2 tokens of 2
  // classes.
  static __device__ __forceinline__ void read_fragment(const Fp8Shared& shared, int stage, int warp,
                                                       int k, uint32_t (&fragment)[4]) {
    const int lane = threadIdx.x % kWarpSize;
    const uint8_t* token = shared.stages[stage].tail[k * kWgmmaFp8Depth + lane];
    uint32_t pairs[4];
    load_matrices_transposed(pairs, token + (warp ^ lane % 8) * kWarpRows);
    const auto* of_consumer = shared.scales[stage].biases[warp / kWarpgroupWarps];
    const uint4 biases = reinterpret_cast<const uint4*>(of_consumer)[lane % 4 * 2 + k / 2];
    XENT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t bytes = __byte_perm(pairs[i & 2], pairs[i | 1], i % 2 == 0 ? 0x6420 : 0x7531);
      const uint32_t words[] = {biases.x, biases.y, biases.z, biases.w};
      fragment[i] = gemm::lower_bytes(bytes, words[k % 2 * 2 + i / 2]);
    }
    pin_registers(fragment);
  }

  static __device__ __forceinline__ void multiply(const Fp8Job<Product>& job, Fp8Shared& shared,
                                                  const Fp8Tile& tile, int warp, Fp8Step& step,
                                                  Totals& totals) {
    // A narrow last tile saves 8% at 640 hidden units on an H200. The input's gradient loses by it.
    if (job.product.hidden - tile.column_tile * gemm::kTileColumns <= kNarrowColumns) {
      multiply_columns<kNarrowColumns>(job, shared, tile, warp, step, totals);
    } else {
      multiply_columns<gemm::kTileColumns>(job, shared, tile, warp, step, totals);
    }
  }

  // Half a step is read while the half before it is multiplied. No more would fit the registers.
  template <int kColumns>
  static __device__ __forceinline__ void multiply_columns(const Fp8Job<Product>& job,
                                                          Fp8Shared& shared, const Fp8Tile& tile,
                                                          int warp, Fp8Step& step, Totals& totals) {
    constexpr int kHalf = kWgmmasInStep / 2;
    const Product& product = job.product;
    const int first_scale =
        class_tile_of(product, tile.first_row, warp / kWarpgroupWarps) * product.chunks();
    float sums[Totals::kCount];
    uint32_t fragments[kWgmmasInStep][4];

    const auto take_half = [&](Fp8Step at, int first, bool starts) {
      XENT_UNROLL
      for (int k = first; k < first + kHalf; ++k)
        read_fragment(shared, at.stage, warp, k, fragments[k]);
      const uint64_t right = wgmma_descriptor(shared.stages[at.stage].operand);
      wgmma_fence();
      XENT_UNROLL
      for (int k = first; k < first + kHalf; ++k) {
        wgmma_fp8<kColumns>(sums, fragments[k], advance_descriptor(right, k * kWgmmaFp8Depth),
                            !starts || k > first);
      }
      wgmma_commit();
      wgmma_wait<1>();
    };

    static_assert(kLeastSteps == 2);
    XENT_NO_UNROLL
    for (int chunk = tile.first_step / kLeastSteps; chunk < tile.end_step / kLeastSteps; ++chunk) {
      const float scale = __ldg(product.chunk_scales + (first_scale + chunk));
      const Fp8Step earlier = step, later = step.next();
      earlier.wait(shared);
      take_half(earlier, 0, true);
      take_half(earlier, kHalf, false);
      later.wait(shared);
      take_half(later, 0, false);
      earlier.release(shared);
      take_half(later, kHalf, false);
      wgmma_wait<0>();
      later.release(shared);
      totals.add<kColumns>(sums, scale, scale);
      step = later.next();
    }
  }
};

}  // namespace xent::cuda
