// Loads and stores any float type as vectors of its accumulator type. For 16-bit floats that needs
// x86's conversion instructions. Without them, convert.h lets the compiler vectorise a whole run.
#pragma once

#include "core/dtype.h"
#include "cpu/simd.h"

namespace xent::cpu::XENT_ISA {

template <class T>
constexpr bool kIs16Bit = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

constexpr bool kConverts16Bit = XENT_VECTOR_BYTES > 16;

template <class T, std::enable_if_t<std::is_floating_point_v<T>, int> = 0>
XENT_INLINE Vector<T> load_wide(const T* from) {
  return load(from);
}

template <class T, std::enable_if_t<std::is_floating_point_v<T>, int> = 0>
XENT_INLINE void store_narrow(T* to, Vector<T> vector) {
  store(to, vector);
}

#if XENT_VECTOR_BYTES > 16
// As many 16-bit values as a vector has floats.
struct Vector16 {
  using Floats = Vector<float>;
  using Words = Vector<uint32_t>;
#if XENT_VECTOR_BYTES == 64
  // GCC warns that the forms without a mask read an unset value.
  static constexpr __mmask16 kAll = 0xffff;
  __m256i bits;

  XENT_INLINE Floats as_float16() const { return _mm512_maskz_cvtph_ps(kAll, bits); }
  XENT_INLINE Words as_words() const {
    return reinterpret_cast<Words>(_mm512_maskz_cvtepu16_epi32(kAll, bits));
  }
  static XENT_INLINE Vector16 to_float16(Floats floats) {
    return {_mm512_maskz_cvtps_ph(kAll, floats, _MM_FROUND_TO_NEAREST_INT)};
  }
  static XENT_INLINE Vector16 of(Words words) {
    return {_mm512_maskz_cvtepi32_epi16(kAll, reinterpret_cast<__m512i>(words))};
  }
#else
  __m128i bits;

  XENT_INLINE Floats as_float16() const { return _mm256_cvtph_ps(bits); }
  XENT_INLINE Words as_words() const {
    return reinterpret_cast<Words>(_mm256_cvtepu16_epi32(bits));
  }
  static XENT_INLINE Vector16 to_float16(Floats floats) {
    return {_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT)};
  }
  static XENT_INLINE Vector16 of(Words words) {
    const auto both = reinterpret_cast<__m256i>(words);
    return {_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1))};
  }
#endif
};

template <class T, std::enable_if_t<kIs16Bit<T>, int> = 0>
XENT_INLINE Vector<float> load_wide(const T* from) {
  Vector16 narrow;
  memcpy(&narrow, from, sizeof narrow);
  if constexpr (std::is_same_v<T, Half>) return narrow.as_float16();
  return reinterpret_cast<Vector<float>>(narrow.as_words() << 16);
}

template <class T, std::enable_if_t<kIs16Bit<T>, int> = 0>
XENT_INLINE void store_narrow(T* to, Vector<float> vector) {
  // As `round_to_bfloat16` does.
  const auto bits = reinterpret_cast<Vector16::Words>(vector);
  const auto rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
  const Vector16 narrow =
      std::is_same_v<T, Half>
          ? Vector16::to_float16(vector)
          : Vector16::of((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fc0U : rounded);
  memcpy(to, &narrow, sizeof narrow);
}
#endif

}  // namespace xent::cpu::XENT_ISA
