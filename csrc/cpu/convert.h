// Moves runs of any dtype and stride to and from small buffers of the accumulator type, so that the
// mathematics is compiled for two types only.
#pragma once

#include "core/dtype.h"
#include "cpu/simd.h"
#include "cpu/vector_io.h"

namespace xent::cpu::XENT_ISA {

// Evenly spaced elements of an array.
struct Run {
  AnyArray array;
  int64_t start;
  int64_t stride;
  int length;
};

template <class Acc, class T>
constexpr bool kConvertsInVectors = kConverts16Bit && kIs16Bit<T> && std::is_same_v<Acc, float>;

template <class Acc, class T>
void gather_from(const T* __restrict from, int64_t stride, int length, Acc* __restrict to) {
  if (stride == 1) {
    int i = 0;
    if constexpr (kConvertsInVectors<Acc, T>) {
      for (; i + kLanes<Acc> <= length; i += kLanes<Acc>) store(to + i, load_wide(from + i));
    }
    for (; i < length; ++i) to[i] = read<Acc>(from, i);
  } else {
    XENT_UNROLL
    for (int i = 0; i < length; ++i) to[i] = read<Acc>(from, i * stride);
  }
}

template <class Acc, class T>
void scatter_to(T* __restrict to, int64_t stride, int length, const Acc* __restrict from) {
  if (stride == 1) {
    int i = 0;
    if constexpr (kConvertsInVectors<Acc, T>) {
      for (; i + kLanes<Acc> <= length; i += kLanes<Acc>) store_narrow(to + i, load(from + i));
    }
    for (; i < length; ++i) write(to, i, from[i]);
  } else {
    XENT_UNROLL
    for (int i = 0; i < length; ++i) write(to, i * stride, from[i]);
  }
}

template <class Acc>
void gather(const Run& run, Acc* to) {
  with_numbers(run.array, [&](const auto* from) {
    gather_from(from + run.start, run.stride, run.length, to);
  });
}

template <class Acc>
void scatter(const Run& run, const Acc* from) {
  with_floats(run.array,
              [&](auto* to) { scatter_to(to + run.start, run.stride, run.length, from); });
}

// Returns the run's own memory if it can serve as a buffer of `padded` elements, and else null.
template <class Acc>
XENT_INLINE Acc* in_place(const Run& run, int padded) {
  const bool fits = run.array.dtype == kDTypeOf<Acc> && run.stride == 1 && run.length == padded;
  return fits ? run.array.as<Acc>() + run.start : nullptr;
}

// Returns the run's values, followed by `filler` up to `padded` elements.
template <class Acc>
XENT_INLINE const Acc* view(const Run& run, int padded, Acc filler, Acc* buffer) {
  if (const Acc* values = in_place<Acc>(run, padded)) return values;
  for (int i = padded - kLanes<Acc>; i + kLanes<Acc> > run.length && i >= 0; i -= kLanes<Acc>) {
    store(buffer + i, filler - Vector<Acc>{});
  }
  gather(run, buffer);
  return buffer;
}

// Stores `values` in the run, or adds them to it. `spare` is scratch of the same length.
template <class Acc>
XENT_INLINE void store_or_add(const Run& run, Acc* values, bool accumulate, Acc* spare) {
  if (accumulate) {
    gather(run, spare);
    for (int i = 0; i < run.length; ++i) values[i] += spare[i];
  }
  scatter(run, values);
}

}  // namespace xent::cpu::XENT_ISA
