// The order of the GEMM's tiles. The grid is persistent: cluster c takes the tiles c, c + clusters
// and so on. Tiles that run at the same time lie in a few rows and a few classes, so that L2 serves
// most loads.
#pragma once

#include <cstdint>

#include "core/gemm/problem.h"
#include "cuda/gemm/plan.h"

namespace xent::cuda {

// A cluster's tile, of kClusterRows rows and kGemmClasses classes.
struct GemmTile {
  int32_t first_row;
  int32_t class_tile;
};

class TileScheduler {
 public:
  XENT_INLINE TileScheduler(gemm::RowRange rows, int32_t class_tiles, int32_t group)
      : first_row_tile_(rows.first / kClusterRows),
        row_tiles_(rows.first < rows.end ? ceil_div(rows.end, kClusterRows) - first_row_tile_ : 0),
        class_tiles_(class_tiles),
        group_(group) {}

  XENT_INLINE int32_t tiles() const { return row_tiles_ * class_tiles_; }

  // Within a group of row tiles, the rows change fastest. The last group may be smaller.
  XENT_INLINE GemmTile operator[](int32_t index) const {
    const int32_t first = index / (group_ * class_tiles_) * group_;
    const int32_t size = row_tiles_ - first < group_ ? row_tiles_ - first : group_;
    const int32_t within = index - first * class_tiles_;
    return {(first_row_tile_ + first + within % size) * kClusterRows, within / size};
  }

 private:
  int32_t first_row_tile_;
  int32_t row_tiles_;
  int32_t class_tiles_;
  int32_t group_;
};

}  // namespace xent::cuda
