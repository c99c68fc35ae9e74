// The vector type of one instruction set, and the mathematics that the formulas need on it.
#pragma once

#include <cstdint>
#include <limits>

#include "core/arithmetic.h"

namespace xent::cpu::XENT_ISA {

template <class T>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias.
  typedef T Type __attribute__((vector_size(XENT_VECTOR_BYTES)));
};

template <class T>
using Vector = typename VectorOf<T>::Type;

template <class T>
constexpr int kLanes = XENT_VECTOR_BYTES / sizeof(T);

// An integer as wide as T, so that a comparison of these can select among T's lanes.
template <class T>
using Index = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

template <class T>
XENT_INLINE Vector<T> load(const T* from) {
  Vector<T> vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class T>
XENT_INLINE void store(T* to, Vector<T> vector) {
  memcpy(to, &vector, sizeof vector);
}

// Returns first, first + 1, and so on, one for each lane.
template <class T>
XENT_INLINE Vector<Index<T>> count_from(int first) {
  Vector<Index<T>> numbers;
  for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers + first;
}

template <class T>
struct VectorMath {
  using Scalar = T;
  using Integer = Vector<Index<T>>;
  using V = Vector<T>;
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  using Words = Vector<Word>;

  static XENT_INLINE V max(V a, V b) { return a > b ? a : b; }

  static XENT_INLINE Integer bits_of(V x) { return reinterpret_cast<Integer>(x); }
  static XENT_INLINE V with_bits(Integer bits) { return reinterpret_cast<V>(bits); }
  static XENT_INLINE V multiply_add(V a, V b, V c) { return a * b + c; }
  static XENT_INLINE V abs(V x) { return from_bits(bits(x) & ~kSign); }

  static XENT_INLINE V with_sign_of(V magnitude, V x) {
    return from_bits(bits(abs(magnitude)) | (bits(x) & kSign));
  }

  static XENT_INLINE V divide(V dividend, V divisor) { return dividend / divisor; }
  static XENT_INLINE V reciprocal(V x) { return 1 / x; }

  static XENT_INLINE V exp(V x, V rate) {
    return Exponential<T>::template of<VectorMath>(x * rate);
  }
  static XENT_INLINE V exp2(V x) { return exp(x, static_cast<T>(kLn2) - V{}); }
  static XENT_INLINE V to_exponent(V low) { return from_bits(bits(low) << kMantissaBits); }

  // n·ln(2) + 2·atanh((m − 1)/(m + 1)), for x = 2^n·m with m in [√½, √2).
  static XENT_INLINE V log(V x) {
    const V normal = x < Limits::min() ? x * kUnit : x;
    const Words half_root = bits(static_cast<T>(0.7071067811865476) - V{});
    const Words moved = bits(normal) - half_root + (kBias << kMantissaBits);
    const V m = from_bits((moved & ((Word{1} << kMantissaBits) - 1)) + half_root);
    V n = from_bits((moved >> kMantissaBits) | bits(kUnit - V{})) - (kUnit + kBias);
    n = x < Limits::min() ? n - T{kMantissaBits} : n;
    const V s = (m - 1) / (m + 1);
    // The series stops where the next term is below the type's precision.
    V result = n * static_cast<T>(kLn2) + 2 * s * atanh_series<T, kSingle ? 9 : 21>(s * s);
    result = x < kInfinity ? result : x;
    result = x == 0 ? -kInfinity - V{} : result;
    return x < 0 ? kNaN - V{} : result;
  }

  static XENT_INLINE V quick_log2(V x) { return log(x) * Exponential<T>::kLog2E; }

  static XENT_INLINE V log1p(V x) {
    const V sum = x + 1;
    const V lost_in_rounding = (x - (sum - 1)) / sum;
    return log(sum) + (sum == 0 ? V{} : lost_in_rounding);
  }

 private:
  using Limits = std::numeric_limits<T>;
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissaBits = Limits::digits - 1;
  static constexpr Word kSign = Word{1} << (8 * sizeof(T) - 1);
  static constexpr Word kBias = Limits::max_exponent - 1;
  static constexpr T kInfinity = Limits::infinity();
  static constexpr T kNaN = Limits::quiet_NaN();
  static constexpr T kUnit = Word{1} << kMantissaBits;  // from here on, floats are 1 apart

  static XENT_INLINE Words bits(V value) { return reinterpret_cast<Words>(value); }
  static XENT_INLINE V from_bits(Words words) { return reinterpret_cast<V>(words); }
};

// A vector's lanes as a group that records merge across. Every lane gets the result.
template <class T>
struct Lanes {
  using V = Vector<T>;

  XENT_INLINE V max(V value) const { return fold<true, kLanes<T> / 2>(value); }

  template <class... Vs>
  XENT_INLINE void sum(Vs&... values) const {
    ((values = fold<false, kLanes<T> / 2>(values)), ...);
  }

 private:
  template <int kBit, size_t... kLane>
  static XENT_INLINE V swapped(V value, std::index_sequence<kLane...> /*lanes*/) {
    return V{value[kLane ^ kBit]...};
  }

  template <bool kMax, int kBit>
  static XENT_INLINE V fold(V value) {
    if constexpr (kBit == 0) {
      return value;
    } else {
      const V other = swapped<kBit>(value, std::make_index_sequence<kLanes<T>>{});
      return fold<kMax, kBit / 2>(kMax ? VectorMath<T>::max(value, other) : value + other);
    }
  }
};

}  // namespace xent::cpu::XENT_ISA

namespace xent {

template <>
struct Math<cpu::XENT_ISA::Vector<float>> : cpu::XENT_ISA::VectorMath<float> {};

template <>
struct Math<cpu::XENT_ISA::Vector<double>> : cpu::XENT_ISA::VectorMath<double> {};

}  // namespace xent
