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

// As wide as T, so that comparing a vector of them selects among T's lanes.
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

template <class T>
struct VectorMath {
  using Scalar = T;
  using V = Vector<T>;
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  using Words = Vector<Word>;

  static XENT_INLINE V max(V a, V b) { return a > b ? a : b; }

  static XENT_INLINE V divide(V dividend, V divisor) { return dividend / divisor; }

  // For x <= 0: 2^n·2^f, with n whole and |f| <= ½.
  static XENT_INLINE V exp(V x) {
    const V shifted = x * kLog2E + kRounder;
    const V f = x * kLog2E - (shifted - kRounder);
    const V power = from_bits(bits(shifted) << kMantissaBits);
    const V result = exp2_near_zero(f) * power;
    return x < kLogOfSmallest ? V{} : result;
  }

  // n·ln(2) + 2·atanh((m − 1)/(m + 1)), for x = 2^n·m with m in [√½, √2).
  static XENT_INLINE V log(V x) {
    const V normal = x < Limits::min() ? x * kUnit : x;
    const Words half_root = bits(static_cast<T>(0.7071067811865476) - V{});
    const Words moved = bits(normal) - half_root + (kBias << kMantissaBits);
    const V m = from_bits((moved & ((Word{1} << kMantissaBits) - 1)) + half_root);
    V n = from_bits((moved >> kMantissaBits) | bits(kUnit - V{})) - (kUnit + kBias);
    n = x < Limits::min() ? n - T{kMantissaBits} : n;
    const V s = (m - 1) / (m + 1);
    V result = n * static_cast<T>(kLn2) + 2 * s * atanh_series<1>(s * s);
    result = x < kInfinity ? result : x;
    result = x == 0 ? -kInfinity - V{} : result;
    return x < 0 ? kNaN - V{} : result;
  }

  static XENT_INLINE V log1p(V x) {
    const V sum = x + 1;
    const V lost_in_rounding = (x - (sum - 1)) / sum;
    return log(sum) + (sum == 0 ? V{} : lost_in_rounding);
  }

 private:
  using Limits = std::numeric_limits<T>;
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissaBits = Limits::digits - 1;
  static constexpr Word kBias = Limits::max_exponent - 1;
  static constexpr T kInfinity = Limits::infinity();
  static constexpr T kNaN = Limits::quiet_NaN();
  static constexpr T kUnit = Word{1} << kMantissaBits;  // from here on, floats are 1 apart
  // Adding this rounds to a whole number, and leaves that number's biased exponent in the low bits.
  static constexpr T kRounder = kUnit + kUnit / 2 + kBias;
  static constexpr T kLog2E = static_cast<T>(1.4426950408889634);
  static constexpr double kLn2 = 0.6931471805599453;
  static constexpr T kLogOfSmallest = kSingle ? -87 : -708;

  static XENT_INLINE Words bits(V value) { return reinterpret_cast<Words>(value); }
  static XENT_INLINE V from_bits(Words words) { return reinterpret_cast<V>(words); }

  static XENT_INLINE V exp2_near_zero(V f) {
    if constexpr (kSingle) {
      // The polynomial through (0, 1) with the least relative error, which is 9e-8.
      const V high = (1.32647273e-3F * f + 9.67151299e-3F) * f + 5.55073358e-2F;
      return ((high * f + 0.240222424F) * f + 0.693147004F) * f + 1;
    } else {
      return exp2_series<0>(f, 1);
    }
  }

  // Both series stop where the next term is below the type's precision.
  template <int kPower>
  static XENT_INLINE V exp2_series(V f, double coefficient) {
    if constexpr (kPower == 13) {
      return coefficient - V{};
    } else {
      return exp2_series<kPower + 1>(f, coefficient * kLn2 / (kPower + 1)) * f + coefficient;
    }
  }

  template <int kOdd>
  static XENT_INLINE V atanh_series(V square) {
    if constexpr (kOdd == (kSingle ? 9 : 21)) {
      return T{1} / kOdd - V{};
    } else {
      return atanh_series<kOdd + 2>(square) * square + T{1} / kOdd;
    }
  }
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
