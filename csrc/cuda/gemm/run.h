// The Hopper GEMM's entry points. They exist only in a build that defines XENT_WITH_GEMM.
#pragma once

#include "core/gemm/problem.h"
#include "cuda/gemm/plan.h"

namespace xent::cuda {

// Whether the device runs sm_90a code.
bool runs_gemm(int device);

// Queues the problem on `stream`, a cudaStream_t of the device with the index `device`. Waits for
// nothing. Returns the plan of its GEMM.
GemmPlan run_gemm(const gemm::GemmProblem& problem, int device, void* stream,
                  const Overrides& overrides = {});

}  // namespace xent::cuda
