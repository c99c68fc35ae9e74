// A pack is the 16 bytes that a thread loads or stores with one vectorised instruction. This file
// has packs, and the split of a run of elements into them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "cuda/device/pair.cuh"
#include "cuda/plan.h"

namespace xent::cuda {

template <class T>
constexpr int kPackSize = kPackBytes / sizeof(T);

// Bytes past the last multiple of `alignment`, a power of two.
__device__ __forceinline__ int misalignment(const void* pointer, int alignment = kPackBytes) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(pointer)) & (alignment - 1);
}

// Stored as 32-bit words, so that two 16-bit floats share a register until they are used.
template <class T, int kCount = kPackSize<T>>
struct Pack {
  static constexpr int kVectors = kCount / kPackSize<T>;
  static constexpr int kWords = kCount * sizeof(T) / 4;
  uint32_t words[kWords];

  __device__ __forceinline__ void load_aligned(const T* from) {
    // It is half a pack where 16-bit floats accompany a pack of float32.
    if constexpr (kVectors == 0) *this = bit_cast<Pack>(*reinterpret_cast<const uint2*>(from));
    XENT_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const uint4 vector = reinterpret_cast<const uint4*>(from)[i];
      memcpy(&words[4 * i], &vector, sizeof vector);
    }
  }

  __device__ __forceinline__ void load(const T* from) {
    if (misalignment(from) == 0) return load_aligned(from);
    XENT_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 2) {
        words[i] = __byte_perm(from[2 * i].bits, from[2 * i + 1].bits, 0x5410);
      } else {
        words[i] = reinterpret_cast<const uint32_t*>(from)[i];
      }
    }
  }

  // Loads a pack that lies `offset` bytes past an aligned address, in three loads and not eight. It
  // reads up to 8 bytes on either side.
  __device__ __forceinline__ void load_shifted(const T* from, int offset) {
    static_assert(kVectors == 1);
    const auto* pairs =
        reinterpret_cast<const uint2*>(reinterpret_cast<const char*>(from) - offset % 8);
    const uint2 loaded[] = {pairs[0], pairs[1], pairs[2]};
    const uint32_t all[] = {loaded[0].x, loaded[0].y, loaded[1].x,
                            loaded[1].y, loaded[2].x, loaded[2].y};
    const auto word = [&](int i) { return offset & 4 ? all[i + 1] : all[i]; };
    XENT_UNROLL
    for (int i = 0; i < kWords; ++i) {
      words[i] = sizeof(T) == 2 ? __funnelshift_r(word(i), word(i + 1), 8 * offset) : word(i);
    }
  }

  // A streaming store: no kernel here reads the output, and rows that will be read again need the
  // cache.
  __device__ __forceinline__ void store_aligned(T* to) const {
    __stcs(reinterpret_cast<uint4*>(to), bit_cast<uint4>(words));
  }

  __device__ __forceinline__ void store_singly(T* to) const {
    T values[kCount];
    memcpy(values, words, sizeof words);
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) to[i] = values[i];
  }

  __device__ __forceinline__ Accumulator<T> operator[](int i) const {
    if constexpr (sizeof(T) == 2) {
      return from_pair<T>(words[i / 2], i % 2);
    } else if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else {
      return __hiloint2double(static_cast<int>(words[2 * i + 1]), static_cast<int>(words[2 * i]));
    }
  }

  // Returns the max of several packs. 16-bit floats are compared two at a time.
  template <int kPacks>
  static __device__ __forceinline__ Accumulator<T> max(const Pack (&packs)[kPacks]) {
    if constexpr (sizeof(T) == 2 && kHasPairInstructions) {
      uint32_t pair = packs[0].words[0];
      XENT_UNROLL
      for (int i = 1; i < kPacks * kWords; ++i) {
        pair = max_of_pairs<T>(pair, packs[i / kWords].words[i % kWords]);
      }
      return fmaxf(from_pair<T>(pair, 0), from_pair<T>(pair, 1));
    } else {
      Accumulator<T> result = packs[0][0];
      XENT_UNROLL
      for (int i = 1; i < kPacks * kCount; ++i)
        result = Math<Accumulator<T>>::max(packs[i / kCount][i % kCount], result);
      return result;
    }
  }

  // Raises each element to that of `other`.
  __device__ __forceinline__ void cover(const Pack& other) {
    if constexpr (sizeof(T) == 2 && kHasPairInstructions) {
      XENT_UNROLL
      for (int i = 0; i < kWords; ++i) words[i] = max_of_pairs<T>(words[i], other.words[i]);
    } else {
      Accumulator<T> values[kCount];
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = Math<Accumulator<T>>::max(other[i], (*this)[i]);
      *this = rounded(values);
    }
  }

  static __device__ __forceinline__ Pack filled(Accumulator<T> value) {
    Accumulator<T> values[kCount];
    XENT_UNROLL
    for (Accumulator<T>& each : values) each = value;
    return rounded(values);
  }

  static __device__ __forceinline__ Pack rounded(const Accumulator<T> (&values)[kCount]) {
    if constexpr (sizeof(T) > 2) {
      return bit_cast<Pack>(values);
    } else {
      Pack pack;
      XENT_UNROLL
      for (int i = 0; i < kWords; ++i) {
        pack.words[i] = round_to_pair<T>(values[2 * i], values[2 * i + 1]);
      }
      return pack;
    }
  }
};

// Splits a run into whole packs from an aligned address on, and the loose elements at either end.
template <class T>
struct Peeled {
  int head;
  int packs;
  int loose;

  Peeled() = default;
  __device__ __forceinline__ Peeled(const T* run, int length, int alignment) {
    const int head_bytes = -misalignment(run, alignment) & (alignment - 1);
    head = min(length, static_cast<int>(static_cast<unsigned>(head_bytes) / sizeof(T)));
    packs = static_cast<unsigned>(length - head) / kPackSize<T>;
    loose = length - packs * kPackSize<T>;
  }

  // Ignores the address. The first `margin` bytes are loose, and at least one pack at the end.
  static __device__ __forceinline__ Peeled with_margins(int length, int margin) {
    Peeled run;
    run.head = min(length, margin / static_cast<int>(sizeof(T)));
    run.packs = max((length - run.head) / kPackSize<T> - 1, 0);
    run.loose = length - run.packs * kPackSize<T>;
    return run;
  }

  __device__ __forceinline__ int pack_start(int pack) const { return head + pack * kPackSize<T>; }

  __device__ __forceinline__ int loose_index(int i) const {
    return i < head ? i : i + packs * kPackSize<T>;
  }

  // Returns the index of an element's pack or, for a loose element, its index among the loose ones.
  __device__ __forceinline__ int number_of(int index) const {
    if (index < head) return index;
    const int pack = static_cast<unsigned>(index - head) / kPackSize<T>;
    return pack < packs ? pack : index - packs * kPackSize<T>;
  }
};

}  // namespace xent::cuda
