// The shape of the GEMM's tiles, and which of their entries a thread holds.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace xent::gemm {

// A cluster multiplies this many rows by this many classes at a time.
constexpr int kTileRows = 256;
constexpr int kTileClasses = 192;

// Every row of a matrix starts on a multiple of this many elements, which TMA needs.
constexpr int kAlignment = 8;

// Four threads share a tile's row, as wgmma lays out its accumulators. Each holds a fragment: two
// neighbouring classes of every eight.
constexpr int kFragmentsPerRow = 4;
constexpr int kFragmentSize = kTileClasses / kFragmentsPerRow;

// Which classes a fragment holds.
struct FragmentClasses {
  int32_t first;

  XENT_INLINE FragmentClasses(int32_t class_tile, int fragment)
      : first(class_tile * kTileClasses + 2 * fragment) {}

  XENT_INLINE int32_t operator[](int i) const { return first + i / 2 * 8 + i % 2; }

  XENT_INLINE int count_below(int32_t end) const {
    const int32_t span = end - first;
    if (span >= kTileClasses) return kFragmentSize;
    return span <= 0 ? 0 : span / 8 * 2 + (span % 8 < 2 ? span % 8 : 2);
  }

  // Returns −1 if the fragment does not hold the class.
  XENT_INLINE int position_of(int32_t index) const {
    const auto offset = static_cast<uint32_t>(index - first);
    const bool held = offset < uint32_t{kTileClasses} && offset % 8 < 2;
    return held ? static_cast<int>(offset / 8 * 2 + offset % 8) : -1;
  }
};

}  // namespace xent::gemm
