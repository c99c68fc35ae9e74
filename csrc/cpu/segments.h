// The steps of core/segments.h and core/top_k.h on the CPU.
#pragma once

#include "core/top_k.h"
#include "cpu/run.h"

namespace xent::cpu {

void run_segments(const SegmentProblem& problem, ParallelFor parallel_for, InstructionSet set);

}  // namespace xent::cpu
