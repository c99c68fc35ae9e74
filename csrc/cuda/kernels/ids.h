// The steps of core/ids.h and core/id_softmax.h on the GPU. This needs no CUDA header.
#pragma once

#include "core/id_softmax.h"
#include "core/ids.h"

namespace xent::cuda {

// Queues one step on `stream`, a cudaStream_t of the current device.
void run_ids(const IdsProblem& problem, void* stream);
void run_ids(const IdSoftmaxProblem& problem, void* stream);

}  // namespace xent::cuda
