// The gradients of a few entries in each row. These queue their kernels on a cudaStream_t.
#pragma once

#include "core/sparse.h"

namespace xent::cuda {

void add_sparse(const SparseInputGradient& problem, void* stream);
void add_sparse(const SparseWeightGradient& problem, void* stream);

}  // namespace xent::cuda
