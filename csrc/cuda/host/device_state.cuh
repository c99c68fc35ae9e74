// The device memory that lasts from call to call: the guesses and the arrival counters. It is in
// `__device__` variables, since the first call may come under graph capture, where nothing can be
// allocated.
#pragma once

#include <cuda_runtime.h>

#include "core/guess.h"

namespace xent::cuda {

// Both functions are for the current device, whose index is `device`.
GuessSlot* guess_slot(const Problem& problem, int device);

// Returns a counter at 0 for the next launch on `stream`, which must leave it at 0. No launch that
// could run at the same time has it. Returns null once all counters have been handed out.
unsigned* arrival_counter(int device, cudaStream_t stream);

}  // namespace xent::cuda
