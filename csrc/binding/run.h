// Runs a call on the device that its input is on.
#pragma once

#include <string>

#include "binding/call.h"

namespace xent::binding {

// Python allocates every tensor, since an out-of-memory error raised inside torch's stable ABI
// loses its type. This needs no GIL.
void run(const Settings& settings, const Call& call);

// For tensors on a GPU (see cuda/kernels/round_sums.h).
void round_sums(const Tensor& sums, const Tensor& scales, const std::optional<Tensor>& places,
                const Tensor& result);

// Loads the kernels that NVRTC has compiled for a user's loss, and for that GPU's architecture.
cuda::UserKernels load_user_kernels(const std::string& cubin, int32_t device);

// Throws for a label out of range that a GPU has reported (see cuda/host/run.h).
void raise_bad_label(bool synchronize);

}  // namespace xent::binding
