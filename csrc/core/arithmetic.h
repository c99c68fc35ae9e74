// The functions that the formulas need. A formula's type V is a float, a double, or a SIMD vector
// of either, for which the CPU code specialises Math.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/portability.h"

namespace xent {

constexpr double kLn2 = 0.6931471805599453;

// Computes exp(x), for an x that does not overflow it, as 2^n·2^f, with n an integer and |f| <= ½.
// It has no branch, so that it vectorises. V is T or a vector of T.
template <class T>
struct Exponential {
  using Limits = std::numeric_limits<T>;
  static constexpr T kLog2E = static_cast<T>(1.4426950408889634);
  static constexpr T kLogOfSmallest = sizeof(T) == 4 ? -87 : -708;
  // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
  static constexpr T kRounder = (uint64_t{3} << (Limits::digits - 2)) + Limits::max_exponent - 1;

  // `Bits::to_exponent(v)` moves the low bits of v to the exponent's place.
  template <class Bits, class V>
  static XENT_INLINE V of(V x) {
    const V shifted = x * kLog2E + kRounder;
    const V result = exp2_near_zero(x * kLog2E - (shifted - kRounder)) * Bits::to_exponent(shifted);
    return x < kLogOfSmallest ? V{} : result;
  }

  // Approximates 2^f by a polynomial that is exactly 1 at 0. The relative error is 9e-8 for float
  // and 3e-17 for double.
  template <class V>
  static XENT_INLINE V exp2_near_zero(V f) {
    if constexpr (sizeof(T) == 4) {
      const V high = (1.32647273e-3F * f + 9.67151299e-3F) * f + 5.55073358e-2F;
      return ((high * f + 0.240222424F) * f + 0.693147004F) * f + 1;
    } else {
      V sum = (4.4549605981865186e-10 * f + 7.072585949269223e-09) * f + 1.0178062445845774e-07;
      sum = ((sum * f + 1.321544258792169e-06) * f + 1.525273382983612e-05) * f +
            0.0001540353044173605;
      sum = ((sum * f + 0.0013333558146416936) * f + 0.009618129107606888) * f + 0.0555041086648216;
      return ((sum * f + 0.24022650695910097) * f + 0.6931471805599453) * f + 1;
    }
  }
};

// Evaluates a polynomial in x, whose coefficients are given from the highest down.
template <class T, class V, class... Others>
XENT_INLINE V horner(V x, T highest, Others... others) {
  V sum = highest - V{};
  ((sum = sum * x + static_cast<T>(others)), ...);
  return sum;
}

// Above this |u|, tanh(u) from an exponential is as accurate as the series.
constexpr double kTanhSeriesLimit = 0.55;

// tanh(u) for small u, from a Chebyshev fit of (tanh(u)/u − 1)/u² in u². The relative error is 4e-9
// for float and 3e-18 for double.
template <class T, class V>
XENT_INLINE V tanh_series(V u) {
  const V square = u * u;
  const auto series = [&](auto... coefficients) XENT_INLINE_LAMBDA {
    return horner<T>(square, coefficients...) * square * u + u;
  };
  if constexpr (sizeof(T) == 4) {
    return series(-6.61022783e-3F, 2.13093887e-2, -5.39094288e-2, 0.133331137, -0.33333332);
  } else {
    return series(-2.060276537636634e-5, 8.5113136855776712e-5, -2.3463474108872371e-4,
                  5.8893605200740578e-4, -1.455661830100716e-3, 3.5921103786890239e-3,
                  -8.8632343978143548e-3, 2.1869488493666942e-2, -5.3968253967434015e-2,
                  0.13333333333332715, -0.33333333333333333);
  }
}

// atanh(s) / s, from s², up to the term that divides by `kLastOdd`.
template <class T, int kLastOdd, int kOdd = 1, class V>
XENT_INLINE V atanh_series(V square) {
  if constexpr (kOdd == kLastOdd) {
    return T{1} / kOdd - V{};
  } else {
    return atanh_series<T, kLastOdd, kOdd + 2>(square) * square + T{1} / kOdd;
  }
}

// The scalar versions, for the device and the host.
template <class V>
struct Math {
  using Scalar = V;
  using Integer = std::conditional_t<sizeof(V) == 8, int64_t, int32_t>;

  // Returns `b` if `a` is NaN. A GPU has a max instruction for float, but none for double.
  static XENT_INLINE V max(V a, V b) {
    if (sizeof(V) == 4) return std::fmax(a, b);
    return a > b ? a : b;
  }

  static XENT_INLINE Integer bits_of(V x) { return bit_cast<Integer>(x); }
  static XENT_INLINE V with_bits(Integer bits) { return bit_cast<V>(bits); }
  static XENT_INLINE V multiply_add(V a, V b, V c) { return std::fma(a, b, c); }

  // A GPU's compiler does not fuse this one with a later sum.
  static XENT_INLINE V rounded_product(V a, V b) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<V, float>) {
      return __fmul_rn(a, b);
    } else {
      return __dmul_rn(a, b);
    }
#else
    return a * b;
#endif
  }

  static XENT_INLINE V abs(V x) { return std::fabs(x); }
  static XENT_INLINE V with_sign_of(V magnitude, V x) { return std::copysign(magnitude, x); }
  static XENT_INLINE V log(V x) { return std::log(x); }
  static XENT_INLINE V log1p(V x) { return std::log1p(x); }

  // Off by up to 2^-21 near 1, and by 3 ulp elsewhere.
  static XENT_INLINE V quick_log(V x) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<V, float>) return __logf(x);
#endif
    return std::log(x);
  }

  // The same in base 2, for an x that is not subnormal.
  static XENT_INLINE V quick_log2(V x) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<V, float>) {
      asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    } else
#endif
      return std::log2(x);
  }

  // Accurate to 2 ulp, for a divisor between 1 and 2^126.
  static XENT_INLINE V divide(V dividend, V divisor) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<V, float>) return __fdividef(dividend, divisor);
#endif
    return dividend / divisor;
  }

  // Accurate to 1 ulp, for x between 1 and 2^126.
  static XENT_INLINE V reciprocal(V x) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<V, float>) {
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    } else
#endif
      return 1 / x;
  }

  static XENT_INLINE double to_exponent(double low) {
    return bit_cast<double>(bit_cast<uint64_t>(low) << 52);
  }

  // exp(rate·x), which for a double must not overflow. Exactly 1 at 0; results below the normal
  // range may be 0. A GPU multiplies x by log₂e in any case, so there the rate costs nothing.
  static XENT_INLINE V exp(V x, V rate = 1) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<V, float>) {
      return exp2(x * (rate * 1.44269504F));
    } else {
      return Exponential<V>::template of<Math>(x * rate);
    }
#else
    return std::exp(x * rate);
#endif
  }

  static XENT_INLINE V exp2(V x) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<V, float>) {
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    } else
#endif
      return exp(x, static_cast<V>(kLn2));
  }
};

template <class V, class Number>
XENT_INLINE V splat(Number value) {
  return static_cast<typename Math<V>::Scalar>(value) - V{};
}

template <class V>
XENT_INLINE V lowest() {
  return splat<V>(std::is_same_v<typename Math<V>::Scalar, float> ? -FLT_MAX : -DBL_MAX);
}

// log1p(x) for x in [0, 1], in a third of the library's instructions. float uses a minimax fit with
// a relative error of 5e-8, and double the series of 2·atanh(x / (2 + x)).
template <class V>
XENT_INLINE V log1p_of_fraction(V x) {
  using T = typename Math<V>::Scalar;
  if constexpr (sizeof(T) == 4) {
    return x * horner<T>(x, 5.36481664e-3F, -3.00657637e-2, 7.92044923e-2, -0.137537986,
                         0.191536531, -0.248571634, 0.33321324, -0.499996483, 1);
  } else {
    const V inverse = Math<V>::reciprocal(2 + x);
    const V s = x * inverse;
    return (x + x) * inverse * atanh_series<T, 31>(s * s);
  }
}

// Returns sum + mass·value, where a mass of 0 adds nothing even if the value is infinite.
template <class V>
XENT_INLINE V add_term(V sum, V mass, V value) {
  return mass == 0 ? sum : sum + mass * value;
}

// Returns Σ mass·value, as `add_term` has it. A GPU first tries plain multiply-adds, which saves a
// comparison for each term. If their sum is NaN, as beside a masked class, it starts again.
template <class V, int kCount>
XENT_INLINE V sum_of_terms(const V (&masses)[kCount], const V (&values)[kCount]) {
  V sum{};
#ifdef __CUDA_ARCH__
  XENT_UNROLL
  for (int i = 0; i < kCount; ++i) sum = Math<V>::multiply_add(masses[i], values[i], sum);
  if (!XENT_SELDOM(sum != sum)) return sum;
  sum = V{};
#endif
  XENT_UNROLL
  for (int i = 0; i < kCount; ++i) sum = add_term(sum, masses[i], values[i]);
  return sum;
}

// Rounds a float down to a power of two between 2⁻¹¹⁰ and 2¹²⁶. NaN gives the latter.
template <class V>
XENT_INLINE V power_of_two_below(V size) {
  constexpr int32_t kExponent = 0x7f800000;
  const V power = Math<V>::with_bits(Math<V>::bits_of(size) & kExponent);
  return Math<V>::max(power < 0x1p126F ? power : splat<V>(0x1p126F), splat<V>(0x1p-110F));
}

}  // namespace xent
