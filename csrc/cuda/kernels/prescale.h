// Chooses a gradient prescale on the GPU. This needs no CUDA header.
#pragma once

#include "core/prescale.h"

namespace xent::cuda {

// Queues it on `stream`, a cudaStream_t of the current device.
void choose_prescale(const PrescaleProblem& problem, void* stream);

}  // namespace xent::cuda
