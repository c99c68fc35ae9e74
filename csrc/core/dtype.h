// Element types, and conversions between them and the type that sums are kept in.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/portability.h"

namespace xent {

// `size_of` relies on the order.
enum class DType : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
};

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr DType kDTypeOf = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;
template <>
inline constexpr DType kDTypeOf<Half> = DType::kFloat16;
template <>
inline constexpr DType kDTypeOf<BFloat16> = DType::kBFloat16;
template <>
inline constexpr DType kDTypeOf<int32_t> = DType::kInt32;
template <>
inline constexpr DType kDTypeOf<int64_t> = DType::kInt64;
template <>
inline constexpr DType kDTypeOf<uint8_t> = DType::kUInt8;

XENT_INLINE constexpr bool is_floating(DType dtype) { return dtype <= DType::kFloat64; }

XENT_INLINE constexpr DType accumulator_of(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

XENT_INLINE constexpr int size_of(DType dtype) {
  if (is_floating(dtype)) return dtype == DType::kFloat16 ? 2 : 1 << static_cast<int>(dtype);
  return 1 << (static_cast<int>(dtype) & 3);
}

XENT_INLINE float widen(float value) { return value; }
XENT_INLINE double widen(double value) { return value; }
XENT_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

// The host's conversions select and never branch, so that loops over them vectorise. The device's
// are PTX, since NVRTC comes without CUDA's headers.
XENT_INLINE float widen(Half value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const int32_t magnitude = value.bits & 0x7fff;
  const int32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const int32_t normal = (magnitude << 13) + (rebias << 23);
  const auto subnormal = bit_cast<int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const auto unsigned_bits = static_cast<uint32_t>(magnitude < 0x400 ? subnormal : normal);
  return bit_cast<float>(unsigned_bits | (value.bits & 0x8000U) << 16);
#endif
}

XENT_INLINE Half round_to_half(float value) {
#ifdef __CUDA_ARCH__
  Half rounded;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
  return rounded;
#else
  const auto bits = bit_cast<uint32_t>(value);
  const auto magnitude = static_cast<int32_t>(bits & 0x7fffffffU);
  const int32_t normal = (magnitude - ((127 - 15) << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Floats in [0.5, 1) are 2^-24 apart, as subnormal float16s are, so the addition rounds for us.
  const int32_t subnormal =
      bit_cast<int32_t>(bit_cast<float>(magnitude) + 0.5F) - bit_cast<int32_t>(0.5F);
  int32_t rounded = magnitude < bit_cast<int32_t>(0x1p-14F) ? subnormal : normal;
  rounded = rounded > 0x7c00 ? 0x7c00 : rounded;
  rounded = magnitude > 0x7f800000 ? 0x7e00 : rounded;
  return {static_cast<uint16_t>(static_cast<uint32_t>(rounded) | ((bits >> 16) & 0x8000U))};
#endif
}

XENT_INLINE BFloat16 round_to_bfloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  BFloat16 rounded;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
  return rounded;
#else
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
  return {static_cast<uint16_t>((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fc0U : rounded)};
#endif
}

template <class T, class Wide>
XENT_INLINE T narrow(Wide value) {
  if constexpr (std::is_same_v<T, Half>) {
    return round_to_half(static_cast<float>(value));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return round_to_bfloat16(static_cast<float>(value));
  } else {
    return static_cast<T>(value);
  }
}

// An array whose element type is known only at run time.
struct AnyArray {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  template <class T>
  XENT_INLINE T* as() const {
    return static_cast<T*>(data);
  }
};

template <class Wide, class T, class Index>
XENT_INLINE Wide read(const T* array, Index index) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<Wide>(array[index]);
  } else {
    return static_cast<Wide>(widen(array[index]));
  }
}

template <class T, class Index, class Wide>
XENT_INLINE void write(T* array, Index index, Wide value) {
  array[index] = narrow<T>(value);
}

template <class Wide>
XENT_INLINE Wide read(const AnyArray& array, int64_t index) {
  switch (array.dtype) {
    case DType::kFloat16: return read<Wide>(array.as<Half>(), index);
    case DType::kBFloat16: return read<Wide>(array.as<BFloat16>(), index);
    case DType::kFloat32: return read<Wide>(array.as<float>(), index);
    default: return read<Wide>(array.as<double>(), index);
  }
}

template <class Wide>
XENT_INLINE void write(const AnyArray& array, int64_t index, Wide value) {
  switch (array.dtype) {
    case DType::kFloat16: return write(array.as<Half>(), index, value);
    case DType::kBFloat16: return write(array.as<BFloat16>(), index, value);
    case DType::kFloat32: return write(array.as<float>(), index, value);
    default: return write(array.as<double>(), index, value);
  }
}

// Calls `visit` with a pointer of the array's own type, so that a loop chooses only once.
template <class Visit>
XENT_INLINE void with_floats(const AnyArray& array, const Visit& visit) {
  switch (array.dtype) {
    case DType::kFloat16: return visit(array.as<Half>());
    case DType::kBFloat16: return visit(array.as<BFloat16>());
    case DType::kFloat32: return visit(array.as<float>());
    default: return visit(array.as<double>());
  }
}

template <class Visit>
XENT_INLINE void with_numbers(const AnyArray& array, const Visit& visit) {
  switch (array.dtype) {
    case DType::kInt8: return visit(array.as<int8_t>());
    case DType::kInt16: return visit(array.as<int16_t>());
    case DType::kInt32: return visit(array.as<int32_t>());
    case DType::kInt64: return visit(array.as<int64_t>());
    case DType::kUInt8: return visit(array.as<uint8_t>());
    case DType::kUInt16: return visit(array.as<uint16_t>());
    case DType::kUInt32: return visit(array.as<uint32_t>());
    case DType::kUInt64: return visit(array.as<uint64_t>());
    default: return with_floats(array, visit);
  }
}

XENT_INLINE int64_t read_integer(const AnyArray& array, int64_t index) {
  if (array.dtype == DType::kInt64) return array.as<int64_t>()[index];
  switch (array.dtype) {
    case DType::kInt8: return array.as<int8_t>()[index];
    case DType::kInt16: return array.as<int16_t>()[index];
    case DType::kInt32: return array.as<int32_t>()[index];
    case DType::kUInt8: return array.as<uint8_t>()[index];
    case DType::kUInt16: return array.as<uint16_t>()[index];
    case DType::kUInt32: return array.as<uint32_t>()[index];
    default: {
      // Saturated, so that a huge uint64 cannot wrap round to a negative ignore_index.
      const uint64_t value = array.as<uint64_t>()[index];
      return value > INT64_MAX ? INT64_MAX : static_cast<int64_t>(value);
    }
  }
}

}  // namespace xent
