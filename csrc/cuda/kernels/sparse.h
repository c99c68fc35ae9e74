// The products of core/sparse.h on the GPU. This needs no CUDA header.
#pragma once

#include "core/sparse.h"

namespace xent::cuda {

// Each queues its kernels on `stream`, a cudaStream_t of the current device.
void multiply_sparse(const SparseLogits& problem, void* stream);
void multiply_sparse(const SparseInputGradient& problem, void* stream);
void multiply_sparse(const SparseWeightGradient& problem, void* stream);

}  // namespace xent::cuda
