// Instructions on two 16-bit floats of type T in one register. The first is in the low bits.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/dtype.h"

namespace xent::cuda {

#if __CUDA_ARCH__ >= 800
constexpr bool kHasPairInstructions = true;
#else
constexpr bool kHasPairInstructions = false;
#endif

template <class T>
__device__ __forceinline__ float from_pair(uint32_t pair, int index) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return __uint_as_float(index == 1 ? pair & 0xffff0000U : pair << 16);
  } else {
    Half first;
    Half second;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(first.bits), "=h"(second.bits) : "r"(pair));
    return widen(index == 1 ? second : first);
  }
}

template <class T>
__device__ __forceinline__ uint32_t round_to_pair(float first, float second) {
  uint32_t pair;
  if constexpr (!kHasPairInstructions) {
    pair = __byte_perm(narrow<T>(first).bits, narrow<T>(second).bits, 0x5410);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

// Needs `kHasPairInstructions`. Like `fmaxf`, it passes over a NaN.
template <class T>
__device__ __forceinline__ uint32_t max_of_pairs(uint32_t a, uint32_t b) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("max.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  } else {
    asm("max.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  }
  return pair;
}

}  // namespace xent::cuda
