// The steps of the Hopper GEMM in plain loops, so that its mathematics and the Python around it can
// be tested without a GPU. It is far too slow for anything else.
#pragma once

#include "core/gemm/problem.h"

namespace xent::cpu {

void run_gemm(const gemm::GemmProblem& problem);

}  // namespace xent::cpu
