// Loads and stores 8 neighbouring columns of a matrix's row, in any dtype and with any strides.
#pragma once

#include "core/sparse.h"
#include "cuda/device/pack.cuh"

namespace xent::cuda {

constexpr int kLaneColumns = 8;

// T is what the operands are rounded to. With `kPacked`, every operand is packed and has that type
// already, and every matrix of sums is packed and has it or its accumulator's.
template <class T, bool kPacked>
struct Columns {
  using Acc = Accumulator<T>;
  template <class Element>
  using Of = Pack<Element, kLaneColumns>;

  int first;
  int end;  // of the whole row

  __device__ __forceinline__ bool exist() const { return first < end; }

  // Returns zeros past the end.
  template <class Element = T>
  __device__ __forceinline__ Of<Element> load(const Matrix& matrix, int64_t row) const {
    Of<Element> pack{};
    if (!exist()) return pack;
    if constexpr (kPacked) {
      pack.load_aligned(matrix.as<Element>() + row * matrix.row_stride + first);
      return pack;
    } else {
      return Of<Element>::rounded(load_any(matrix, row).each);
    }
  }

  __device__ __forceinline__ Of<Acc> load_sums(const Matrix& sums, int64_t row) const {
    if (!kPacked || sums.dtype == kDTypeOf<Acc>) return load<Acc>(sums, row);
    const Of<T> narrow = load(sums, row);
    Values values;
    XENT_UNROLL
    for (int i = 0; i < kLaneColumns; ++i) values.each[i] = narrow[i];
    return Of<Acc>::rounded(values.each);
  }

  __device__ __forceinline__ void store(const Matrix& sums, int64_t row,
                                        const Acc (&values)[kLaneColumns]) const {
    if (!exist()) return;
    if constexpr (kPacked) {
      sums.dtype == kDTypeOf<Acc> ? store_as<Acc>(sums, row, values)
                                  : store_as<T>(sums, row, values);
    } else {
      XENT_UNROLL
      for (int i = 0; i < kLaneColumns; ++i) {
        if (first + i < end) write(sums, sums.offset(row, first + i), values[i]);
      }
    }
  }

 private:
  struct Values {
    Acc each[kLaneColumns];
  };

  // A float32 weight under autocast comes here too, so that has a branch of its own.
  __device__ __forceinline__ Values load_any(const Matrix& matrix, int64_t row) const {
    Values values;
    if (matrix.is_packed && matrix.dtype == DType::kFloat32) {
      Of<float> pack;
      pack.load_aligned(matrix.as<float>() + row * matrix.row_stride + first);
      XENT_UNROLL
      for (int i = 0; i < kLaneColumns; ++i) values.each[i] = pack[i];
      return values;
    }
    with_floats(matrix, [&](const auto* data) {
      XENT_UNROLL
      for (int i = 0; i < kLaneColumns; ++i) {
        values.each[i] = first + i < end ? read<Acc>(data, matrix.offset(row, first + i)) : 0;
      }
    });
    return values;
  }

  // Not a streaming store, since the next kernel may read the sums.
  template <class Element>
  __device__ __forceinline__ void store_as(const Matrix& sums, int64_t row,
                                           const Acc (&values)[kLaneColumns]) const {
    struct Vectors {
      uint4 each[Of<Element>::kVectors];
    };
    *reinterpret_cast<Vectors*>(sums.as<Element>() + row * sums.row_stride + first) =
        bit_cast<Vectors>(Of<Element>::rounded(values));
  }
};

}  // namespace xent::cuda
