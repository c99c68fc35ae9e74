// The Hopper GEMM's entry points. They exist only in a build that defines XENT_WITH_GEMM.
#pragma once

#include "core/gemm/problem.h"
#include "core/gemm/tail_product.h"
#include "cuda/gemm/plan.h"

namespace xent::cuda {

// Whether the device runs sm_90a code.
bool runs_gemm(int device);

// Queues the problem on `stream`, a cudaStream_t of the device with the index `device`. Waits for
// nothing. Returns the plan of its GEMM.
GemmPlan run_gemm(const gemm::GemmProblem& problem, int device, void* stream,
                  const Overrides& overrides = {});

// The FP8 backward pass's steps on the tail, which are queued in the same way.
void convert_weight(const gemm::WeightOperand& weight, void* stream);
void multiply_tail(const gemm::InputProduct& product, int device, void* stream,
                   const Overrides& overrides = {});
void multiply_tail(const gemm::WeightProduct& product, int device, void* stream,
                   const Overrides& overrides = {});
void multiply_tail(const gemm::BiasProduct& product, void* stream);

}  // namespace xent::cuda
