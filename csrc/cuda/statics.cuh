// What lasts on a device from call to call. It is static, since the first call may come under graph
// capture, where nothing can be allocated.
#pragma once

#include <cuda_runtime.h>

#include "core/guess.h"

namespace xent::cuda {

// Both are for the current device, whose index is `device`.
GuessSlot* guess_slot(const Problem& problem, int device);

// A counter at 0 that no other launch can be using while the next one on `stream` runs, and that
// this one must leave at 0. Null once all have been handed out.
unsigned* arrival_counter(int device, cudaStream_t stream);

}  // namespace xent::cuda
