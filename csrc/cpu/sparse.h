// The products of core/sparse.h on the CPU.
#pragma once

#include "core/sparse.h"
#include "cpu/run.h"

namespace xent::cpu {

void multiply_sparse(const SparseLogits& problem, ParallelFor parallel_for);
void multiply_sparse(const SparseInputGradient& problem, ParallelFor parallel_for);
void multiply_sparse(const SparseWeightGradient& problem, ParallelFor parallel_for);

}  // namespace xent::cpu
