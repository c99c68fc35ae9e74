// The steps of core/ids.h on the CPU.
#pragma once

#include "core/ids.h"
#include "cpu/run.h"

namespace xent::cpu {

void run_ids(const IdsProblem& problem, ParallelFor parallel_for);

}  // namespace xent::cpu
