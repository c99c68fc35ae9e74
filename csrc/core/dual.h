// Dual numbers, which carry a derivative beside each value. A user's loss is written with these
// functions, whose names are those of the operations in softmax_xent/_user_loss/graph.py.
#pragma once

#include <cmath>

#include "core/dtype.h"
#include "core/losses/binary.h"

namespace xent::dual {

// `depends` says whether the value follows from the variable at this element. If not, its slope
// stays out of the chain rule, where an infinite factor would turn it to NaN: sqrt(relu(x)) has a
// slope of 0 at −1. The flag is known at compile time, except after a `where`.
template <class V>
struct Dual {
  V value;
  V slope = 0;
  bool depends = false;

  // Adding −0 changes no number, so the compiler drops that addition.
  XENT_INLINE V slope_times(V partial) const { return depends ? slope * partial : -V{}; }
};

template <class V>
XENT_INLINE Dual<V> chain(V value, Dual<V> a, V by_a) {
  return {value, a.slope_times(by_a), a.depends};
}

template <class V>
XENT_INLINE Dual<V> chain(V value, Dual<V> a, V by_a, Dual<V> b, V by_b) {
  return {value, a.slope_times(by_a) + b.slope_times(by_b), a.depends || b.depends};
}

template <class V>
XENT_INLINE Dual<V> detach(Dual<V> a) {
  return {a.value};
}

// CUDA 13.0 merges two choices that look like a min or a max, and forgets that a comparison with
// NaN is false: after c = (1 < x ? 1 : x), it takes (c < 1 ? c : 1) for c. So it must not see where
// a condition comes from.
XENT_INLINE bool opaque(bool condition) {
#ifdef __CUDA_ARCH__
  int bit = condition;
  asm("" : "+r"(bit));
  return bit != 0;
#else
  return condition;
#endif
}

template <class V>
XENT_INLINE Dual<V> where(bool condition, Dual<V> a, Dual<V> b) {
  condition = opaque(condition);
  return {condition ? a.value : b.value, condition ? a.slope : b.slope,
          condition ? a.depends : b.depends};
}

template <class V>
XENT_INLINE Dual<V> neg(Dual<V> a) {
  return chain(-a.value, a, V{-1});
}

template <class V>
XENT_INLINE Dual<V> add(Dual<V> a, Dual<V> b) {
  return chain(a.value + b.value, a, V{1}, b, V{1});
}

template <class V>
XENT_INLINE Dual<V> sub(Dual<V> a, Dual<V> b) {
  return chain(a.value - b.value, a, V{1}, b, V{-1});
}

// The product is rounded as in torch, and never fused with a sum, so that corners lie where they do
// there: sign(x·t − x·t) is 0.
template <class V>
XENT_INLINE Dual<V> mul(Dual<V> a, Dual<V> b) {
  return chain(Math<V>::rounded_product(a.value, b.value), a, b.value, b, a.value);
}

template <class V>
XENT_INLINE Dual<V> div(Dual<V> a, Dual<V> b) {
  const V quotient = a.value / b.value;
  return chain(quotient, a, 1 / b.value, b, -quotient / b.value);
}

// It is seldom needed, and a kernel would have dozens of copies, which take NVRTC a second.
template <class V>
XENT_NO_INLINE V lower_power(V base, V exponent) {
  return std::pow(base, exponent - 1);
}

// As in torch, the slope is 0 along a^0 and along 0^b.
template <class V>
XENT_INLINE Dual<V> pow(Dual<V> a, Dual<V> b) {
  const V power = std::pow(a.value, b.value);
  // A second `pow` is slow, so it is taken only where the first has left no digits to divide.
  const bool may_divide = std::fabs(power) > V{0x1p-120} && std::fabs(power) < V{0x1p120};
  const V lower = may_divide || !a.depends ? power / a.value : lower_power(a.value, b.value);
  return chain(power, a, b.value == 0 ? 0 : b.value * lower, b,
               a.value == 0 && b.value >= 0 ? 0 : power * std::log(a.value));
}

template <class V>
XENT_INLINE Dual<V> sign(Dual<V> a) {
  return {(a.value > 0 ? V{1} : V{}) - (a.value < 0 ? V{1} : V{})};
}

template <class V>
XENT_INLINE Dual<V> abs(Dual<V> a) {
  return chain(std::fabs(a.value), a, sign(a).value);
}

template <class V>
XENT_INLINE Dual<V> exp(Dual<V> a) {
  const V value = std::exp(a.value);
  return chain(value, a, value);
}

template <class V>
XENT_INLINE Dual<V> expm1(Dual<V> a) {
  return chain(std::expm1(a.value), a, std::exp(a.value));
}

template <class V>
XENT_INLINE Dual<V> log(Dual<V> a) {
  return chain(std::log(a.value), a, 1 / a.value);
}

template <class V>
XENT_INLINE Dual<V> log1p(Dual<V> a) {
  return chain(std::log1p(a.value), a, 1 / (1 + a.value));
}

template <class V>
XENT_INLINE Dual<V> sqrt(Dual<V> a) {
  const V root = std::sqrt(a.value);
  return chain(root, a, V{0.5} / root);
}

// 1 − tanh² would cancel where tanh saturates.
template <class V>
XENT_INLINE Dual<V> tanh(Dual<V> a) {
  return chain(std::tanh(a.value), a, 4 * Sigmoids<V>(2 * a.value).slope());
}

template <class V>
XENT_INLINE Dual<V> erf(Dual<V> a) {
  constexpr auto kTwoOverRootPi = static_cast<V>(1.1283791670955126);
  return chain(std::erf(a.value), a, kTwoOverRootPi * std::exp(-a.value * a.value));
}

template <class V>
XENT_INLINE Dual<V> sigmoid(Dual<V> a) {
  const Sigmoids<V> sigmoids(a.value);
  return chain(a.value < 0 ? sigmoids.smaller() : sigmoids.larger, a, sigmoids.slope());
}

template <class V>
XENT_INLINE Dual<V> softplus(Dual<V> a) {
  const V tail = log1p_of_fraction(Sigmoids<V>(a.value).decay);
  return chain(a.value < 0 ? tail : a.value + tail, a, sigmoid(a).value);
}

// These three give a comparison its operands in the dtype in which torch would compare them.
template <class V>
XENT_INLINE Dual<V> to_bfloat16(Dual<V> a) {
  return {widen(narrow<BFloat16>(a.value))};
}

template <class V>
XENT_INLINE Dual<V> to_float16(Dual<V> a) {
  return {widen(narrow<Half>(a.value))};
}

template <class V>
XENT_INLINE Dual<V> to_float32(Dual<V> a) {
  return {static_cast<float>(a.value)};
}

template <class V>
XENT_INLINE bool lt(Dual<V> a, Dual<V> b) {
  return a.value < b.value;
}

template <class V>
XENT_INLINE bool le(Dual<V> a, Dual<V> b) {
  return a.value <= b.value;
}

template <class V>
XENT_INLINE bool eq(Dual<V> a, Dual<V> b) {
  return a.value == b.value;
}

XENT_INLINE bool logical_not(bool a) { return !a; }
XENT_INLINE bool logical_and(bool a, bool b) { return a && b; }
XENT_INLINE bool logical_or(bool a, bool b) { return a || b; }
XENT_INLINE bool logical_xor(bool a, bool b) { return a != b; }

}  // namespace xent::dual
