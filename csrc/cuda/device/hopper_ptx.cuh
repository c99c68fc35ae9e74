// Inline PTX for the GEMM: TMA, wgmma and warp specialisation. It compiles only for sm_90a.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/device/ptx.cuh"

namespace xent::cuda {

// Loads the box whose corner is at (`row`, `column`), and counts its bytes at `mbarrier`. Whatever
// lies outside the matrix is read as 0.
__device__ __forceinline__ void tma_load(void* shared, const CUtensorMap& map, int row, int column,
                                         Mbarrier& mbarrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&mbarrier))
      : "memory");
}

// Like `tma_load`, to the same addresses in each block whose bit is set in `blocks`.
__device__ __forceinline__ void tma_multicast(void* shared, const CUtensorMap& map, int row,
                                              int column, Mbarrier& mbarrier, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&mbarrier)), "h"(blocks)
      : "memory");
}

// Loads a run of bytes. Its addresses and its length are multiples of 16.
__device__ __forceinline__ void bulk_load(void* shared, const void* global, int bytes,
                                          Mbarrier& mbarrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&mbarrier))
      : "memory");
}

// Stores a box, without whatever lies outside the matrix.
__device__ __forceinline__ void tma_store(const CUtensorMap& map, int row, int column,
                                          const void* shared) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(column), "r"(row), "r"(shared_address(shared))
      : "memory");
}

// Waits until this thread's stores have read their shared memory.
__device__ __forceinline__ void wait_for_tma_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ __forceinline__ void wait_for_tma_stores() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// Orders this thread's reads and writes of shared memory before TMA's.
__device__ __forceinline__ void fence_for_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Stores four 8×8 matrices of 16-bit values, which the warp holds as it holds accumulators. Lane i
// gives the address of row i % 8 of matrix i / 8.
__device__ __forceinline__ void store_matrices(void* shared_row, const uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(shared_row)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// The inverse, but it transposes each matrix.
__device__ __forceinline__ void load_matrices_transposed(uint32_t (&pairs)[4],
                                                         const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(shared_address(shared_row))
               : "memory");
}

// Each rounds four floats to the bytes of a word.
#define XENT_ROUND_TO_FP8(format)                                                             \
  __device__ __forceinline__ uint32_t round_to_##format(float a, float b, float c, float d) { \
    uint32_t word;                                                                            \
    asm("{ .reg .b16 low, high;\n"                                                            \
        "cvt.rn.satfinite." #format                                                           \
        "x2.f32 low, %2, %1;\n"                                                               \
        "cvt.rn.satfinite." #format                                                           \
        "x2.f32 high, %4, %3;\n"                                                              \
        "mov.b32 %0, {low, high}; }"                                                          \
        : "=r"(word)                                                                          \
        : "f"(a), "f"(b), "f"(c), "f"(d));                                                    \
    return word;                                                                              \
  }
XENT_ROUND_TO_FP8(e4m3)
XENT_ROUND_TO_FP8(e5m2)
#undef XENT_ROUND_TO_FP8

// Adds in L2, so that the thread does not wait for a load.
__device__ __forceinline__ void add_to_global(float* global, const float (&values)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(global), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

__device__ __forceinline__ int32_t load_acquire(const int32_t* global) {
  int32_t value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(global) : "memory");
  return value;
}

// Describes an operand of wgmma whose rows are 128 bytes, as TMA writes them with that swizzle.
__device__ __forceinline__ uint64_t wgmma_descriptor(const void* shared) {
  constexpr uint64_t kLeadingOffset = uint64_t{1} << 16;  // not used under a swizzle
  constexpr uint64_t kEightRows = uint64_t{8 * 128 / 16} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return (shared_address(shared) & 0x3ffff) / 16 | kLeadingOffset | kEightRows | kSwizzle128;
}

// Returns the descriptor of the operand that starts `bytes` later.
__device__ __forceinline__ uint64_t advance_descriptor(uint64_t descriptor, int bytes) {
  return descriptor + bytes / 16;
}

constexpr int kWgmmaRows = 64;
constexpr int kWgmmaDepth = 16;
constexpr int kWgmmaFp8Depth = 32;

#define XENT_4_OPERANDS(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define XENT_16_OPERANDS(i) \
  XENT_4_OPERANDS(i), XENT_4_OPERANDS(i + 4), XENT_4_OPERANDS(i + 8), XENT_4_OPERANDS(i + 12)

#define XENT_96_OPERANDS                                                                 \
  XENT_16_OPERANDS(0), XENT_16_OPERANDS(16), XENT_16_OPERANDS(32), XENT_16_OPERANDS(48), \
      XENT_16_OPERANDS(64), XENT_16_OPERANDS(80)
#define XENT_32_NAMES                                                                     \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define XENT_NEXT_64_NAMES                                                           \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define XENT_96_NAMES XENT_32_NAMES ", " XENT_NEXT_64_NAMES

// Starts d += a·bᵀ for a warpgroup, where a is 64×16 and b is 192×16, in bfloat16.
__device__ __forceinline__ void wgmma(float (&d)[96], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n192k16.f32.bf16.bf16 {" XENT_96_NAMES
               "}, %96, %97, 1, 1, 1, 0, 0;"
               : XENT_96_OPERANDS
               : "l"(a), "l"(b));
}

#define XENT_WGMMA_FP8(columns, d_names, a_names, ...)                                         \
  asm volatile(                                                                                \
      "{ .reg .pred adds; setp.ne.b32 adds, %97, 0;\n"                                         \
      "wgmma.mma_async.sync.aligned.m64n" #columns "k32.f32.e5m2.e4m3 {" d_names "}, " a_names \
      ", %96, adds, 1, 1; }"                                                                   \
      : XENT_96_OPERANDS                                                                       \
      : "l"(b), "r"(int{adds}), __VA_ARGS__)

// The same for an a of 64×32 in e5m2, and a b of 192×32 in e4m3. Without `adds` it overwrites d.
__device__ __forceinline__ void wgmma_fp8(float (&d)[96], uint64_t a, uint64_t b, bool adds) {
  XENT_WGMMA_FP8(192, XENT_96_NAMES, "%98", "l"(a));
}

// The same with a in registers, for the first `kColumns` columns of d.
template <int kColumns>
__device__ __forceinline__ void wgmma_fp8(float (&d)[96], const uint32_t (&a)[4], uint64_t b,
                                          bool adds) {
  static_assert(kColumns == 64 || kColumns == 192);
  if constexpr (kColumns == 64) {
    XENT_WGMMA_FP8(64, XENT_32_NAMES, "{%98, %99, %100, %101}", "r"(a[0]), "r"(a[1]), "r"(a[2]),
                   "r"(a[3]));
  } else {
    XENT_WGMMA_FP8(192, XENT_96_NAMES, "{%98, %99, %100, %101}", "r"(a[0]), "r"(a[1]), "r"(a[2]),
                   "r"(a[3]));
  }
}

#undef XENT_WGMMA_FP8
#undef XENT_96_NAMES
#undef XENT_NEXT_64_NAMES
#undef XENT_32_NAMES
#undef XENT_96_OPERANDS
#undef XENT_16_OPERANDS
#undef XENT_4_OPERANDS

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the accumulators past a wgmma fence or wait.
template <int kCount>
__device__ __forceinline__ void pin_registers(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
__device__ __forceinline__ void pin_registers(uint32_t (&values)[kCount]) {
#pragma unroll
  for (uint32_t& value : values) asm volatile("" : "+r"(value)::"memory");
}

template <int kRegisters>
__device__ __forceinline__ void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A named barrier opens once `kThreads` have arrived, whether they wait or not.
template <int kThreads>
__device__ __forceinline__ void named_barrier_wait(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ __forceinline__ void named_barrier_arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

}  // namespace xent::cuda
