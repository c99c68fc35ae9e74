// The FP8 products in plain loops, for tests without a GPU, as in gemm.h. They round their operands
// as a GPU does, but their sums keep all of float32's bits.
#pragma once

#include "core/gemm/tail_product.h"

namespace xent::cpu {

void convert_weight(const gemm::WeightOperand& weight);
void multiply_tail(const gemm::InputProduct& product);
void multiply_tail(const gemm::WeightProduct& product);
void multiply_tail(const gemm::BiasProduct& product);

}  // namespace xent::cpu
