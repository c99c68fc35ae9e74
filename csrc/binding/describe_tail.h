// The parts of the FP8 backward pass's problems that the GEMM's own share.
#pragma once

#include <cstdint>

#include "binding/describer.h"
#include "core/gemm/tail.h"
#include "core/sparse.h"

namespace xent::binding {

// Returns the memory of a contiguous matrix whose rows all start on 16 bytes.
template <class T>
T* aligned_matrix(const Describer& describer, const MaybeTensor& tensor, const char* name,
                  int64_t rows, int64_t columns) {
  T* first = describer.typed<T>(given(tensor, name), name, rows * columns);
  require(reinterpret_cast<uintptr_t>(first) % 16 == 0 && columns % gemm::kAlignment == 0, name);
  return first;
}

gemm::Tail describe_tail(const MaybeTensor& tile, const MaybeTensor& exponents, int64_t classes,
                         const Describer& describer);

gemm::TailRow* describe_tail_rows(const MaybeTensor& tail_rows, int64_t rows,
                                  const Describer& describer);

// The values must be of the accumulator type of `dtype`.
SparseRows describe_entries(const MaybeTensor& indices, const MaybeTensor& values, int64_t classes,
                            DType dtype, const Describer& describer);

}  // namespace xent::binding
