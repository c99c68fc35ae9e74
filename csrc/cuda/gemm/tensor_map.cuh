// Describes a matrix to TMA.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/host/driver.cuh"

namespace xent::cuda {

constexpr uint32_t kBoxBytes = 128;

// TMA moves the matrix in swizzled boxes of `box_rows` × kBoxBytes. A `pitch` of 0 means `columns`.
template <class T>
CUtensorMap tensor_map(const T* data, uint64_t rows, uint64_t columns, uint32_t box_rows,
                       uint64_t pitch = 0) {
  static_assert(sizeof(T) <= 2);
  constexpr auto kType =
      sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const cuuint64_t sizes[] = {columns, rows};
  const cuuint64_t row_bytes[] = {(pitch != 0 ? pitch : columns) * sizeof(T)};
  const cuuint32_t box[] = {kBoxBytes / sizeof(T), box_rows};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  check(XENT_DRIVER(cuTensorMapEncodeTiled)(
            &map, kType, 2, const_cast<T*>(data), sizes, row_bytes, box, steps,
            CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a matrix to TMA");
  return map;
}

}  // namespace xent::cuda
