// The steps of core/ids.h and core/id_softmax.h on the CPU.
#pragma once

#include "core/id_softmax.h"
#include "core/ids.h"
#include "cpu/run.h"

namespace xent::cpu {

void run_ids(const IdsProblem& problem, ParallelFor parallel_for);
void run_ids(const IdSoftmaxProblem& problem, ParallelFor parallel_for);

}  // namespace xent::cpu
