// The order of the GEMM's tiles. Tiles that run at the same time lie in a few rows and a few
// columns, so that L2 serves most loads.
#pragma once

#include <cstdint>

#include "core/gemm/tile.h"

namespace xent::cuda {

// A cluster's tile.
struct GemmTile {
  int32_t first_row;
  int32_t column_tile;
};

struct TileScheduler {
  int32_t row_tiles;
  int32_t column_tiles;
  int32_t group;                    // the row tiles that go through the columns together
  const int32_t* listed = nullptr;  // which row tiles those are, unless they are the first

  XENT_INLINE int32_t tiles() const { return row_tiles * column_tiles; }

  // Within a group of row tiles, the rows change fastest. The last group may be smaller.
  XENT_INLINE GemmTile operator[](int32_t index) const {
    const int32_t first = index / (group * column_tiles) * group;
    const int32_t size = row_tiles - first < group ? row_tiles - first : group;
    const int32_t within = index - first * column_tiles;
    const int32_t row_tile = first + within % size;
    return {(listed != nullptr ? listed[row_tile] : row_tile) * gemm::kTileRows, within / size};
  }
};

}  // namespace xent::cuda
