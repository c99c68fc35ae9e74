// The steps between a linear layer's GEMMs, which cost little beside those.
#pragma once

#include "core/input_scaling.h"
#include "core/narrowing.h"
#include "cpu/run.h"

namespace xent::cpu {

void narrow_gradient(const NarrowingProblem& problem, ParallelFor parallel_for);
void scale_input(const InputScaling& scaling);

}  // namespace xent::cpu
