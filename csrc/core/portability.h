// What lets one source compile for the host and for the device.
#pragma once

#include <cstring>

// Always inlined, so that the linker never swaps in a copy built for another instruction set.
#ifdef __CUDACC__
#define XENT_INLINE __host__ __device__ __forceinline__
#define XENT_INLINE_LAMBDA
#define XENT_NO_INLINE __host__ __device__ __noinline__
#else
#define XENT_INLINE inline __attribute__((always_inline))
#define XENT_INLINE_LAMBDA __attribute__((always_inline))
#define XENT_NO_INLINE __attribute__((noinline))
#endif

#ifdef __CUDA_ARCH__
#define XENT_UNROLL _Pragma("unroll")
#define XENT_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define XENT_UNROLL
#define XENT_NO_UNROLL
#else
#define XENT_UNROLL _Pragma("GCC unroll 8")
#define XENT_NO_UNROLL _Pragma("GCC unroll 1")
#endif

#define XENT_SELDOM(condition) __builtin_expect(static_cast<bool>(condition), false)

namespace xent {

template <class To, class From>
XENT_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Reads a T from memory that is aligned for it.
template <class T>
XENT_INLINE T read_as(const void* memory) {
  T value;
  memcpy(&value, __builtin_assume_aligned(memory, alignof(T)), sizeof(T));
  return value;
}

XENT_INLINE int count_bits(unsigned bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

template <class Integer>
XENT_INLINE constexpr Integer ceil_div(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
XENT_INLINE constexpr Integer round_up(Integer value, Integer multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace xent
