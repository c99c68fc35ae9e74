// The steps of core/segments.h and core/top_k.h on the GPU. This needs no CUDA header.
#pragma once

#include "core/top_k.h"

namespace xent::cuda {

// Queues them all on `stream`, a cudaStream_t of the current device.
void run_segments(const SegmentProblem& problem, void* stream);

}  // namespace xent::cuda
