// The gradients of a few entries in each row.
#pragma once

#include "core/sparse.h"

namespace xent::cpu {

void add_sparse(const SparseInputGradient& problem);
void add_sparse(const SparseWeightGradient& problem);

}  // namespace xent::cpu
