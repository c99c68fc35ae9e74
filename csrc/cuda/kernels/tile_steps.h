// The steps between a linear layer's GEMMs. This needs no CUDA header.
#pragma once

#include "core/input_scaling.h"
#include "core/narrowing.h"

namespace xent::cuda {

// Both queue a kernel on `stream`, a cudaStream_t of the current device.
void narrow_gradient(const NarrowingProblem& problem, void* stream);
void scale_input(const InputScaling& scaling, void* stream);

}  // namespace xent::cuda
