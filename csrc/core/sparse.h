// A few classes in each row of a linear layer: their logits, and what their entries of the logits'
// gradient add to the layer's gradients. Each sum has a fixed order.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace xent {

struct Matrix : AnyArray {
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  bool is_packed = false;  // each row is whole runs of 8 adjacent elements, aligned to 16 bytes

  XENT_INLINE int64_t offset(int64_t row, int64_t column) const {
    return row * row_stride + column * column_stride;
  }
};

struct SparseRows {
  int32_t rows = 0;
  int32_t slots = 0;  // in each row
  int32_t classes = 0;
  // These two are rows × slots. An empty slot's class is `classes`, so that it sorts last.
  int32_t* ids = nullptr;
  AnyArray values;  // of the accumulator type

  XENT_INLINE int64_t size() const { return int64_t{rows} * slots; }
};

struct SparseProduct {
  SparseRows entries;
  int32_t hidden = 0;
  DType dtype = DType::kBFloat16;  // what the operands are rounded to first, as under autocast
};

// values = input · weightᵀ + bias, in the slots that are not empty
struct SparseLogits : SparseProduct {
  Matrix input;
  Matrix linear_weight;
  Matrix bias;  // one column; it may be null
};

// sums += entries · weight
struct SparseInputGradient : SparseProduct {
  Matrix linear_weight;
  Matrix sums;
};

// Where one class fills a chunk of this many sorted entries, a GPU sums that chunk in advance. So
// a frequent class does not leave all its work to one warp.
constexpr int kSparseChunk = 128;

// sums += entriesᵀ · (row_scales · input). The entries' ids are sorted, and their values are not.
struct SparseWeightGradient : SparseProduct {
  const int64_t* order = nullptr;  // the slot that each id came from
  Matrix input;
  const float* row_scales = nullptr;  // may be null
  Matrix sums;
  Matrix chunk_sums;  // scratch, with a row for each whole chunk

  template <class Acc>
  XENT_INLINE Acc factor(int64_t slot, int32_t row) const {
    return entries.values.as<Acc>()[slot] * (row_scales != nullptr ? row_scales[row] : 1);
  }
};

// Reads an operand's element, rounded to T.
template <class T>
XENT_INLINE Accumulator<T> read_rounded(const Matrix& matrix, int64_t row, int64_t column) {
  return widen(narrow<T>(read<Accumulator<T>>(matrix, matrix.offset(row, column))));
}

}  // namespace xent
