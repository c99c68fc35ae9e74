// NVRTC has no standard library. This file has the parts that the pointwise kernel uses, and stands
// in for every standard header when a user's loss is compiled.
#pragma once

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using uintptr_t = uint64_t;

#define INT64_MAX 0x7fffffffffffffffL
#define FLT_MAX 0x1.fffffep127F
#define DBL_MAX 0x1.fffffffffffffp1023
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)

namespace std {

using ::copysign;
using ::erf;
using ::exp;
using ::expm1;
using ::fabs;
using ::fma;
using ::fmax;
using ::log;
using ::log1p;
using ::log2;
using ::pow;
using ::sqrt;
using ::tanh;

template <class A, class B>
constexpr bool is_same_v = false;
template <class A>
constexpr bool is_same_v<A, A> = true;

template <class T, class... Others>
constexpr bool is_any_of = (is_same_v<T, Others> || ...);

template <class T>
constexpr bool is_integral_v =
    is_any_of<T, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t>;

template <bool kCondition, class Then, class Else>
struct conditional {
  using type = Then;
};

template <class Then, class Else>
struct conditional<false, Then, Else> {
  using type = Else;
};

template <bool kCondition, class Then, class Else>
using conditional_t = typename conditional<kCondition, Then, Else>::type;

template <class T>
struct numeric_limits {
  static constexpr int digits = sizeof(T) == 4 ? 24 : 53;
  static constexpr int max_exponent = sizeof(T) == 4 ? 128 : 1024;
};

}  // namespace std
