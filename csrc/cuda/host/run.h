// The GPU code's entry points. They need no CUDA header.
#pragma once

#include <optional>
#include <string>

#include "core/label.h"
#include "core/problem.h"
#include "cuda/host/planner.h"
#include "cuda/host/user_kernels.h"

namespace xent::cuda {

// Queues the problem on `stream`, a cudaStream_t of the current device, whose index is `device`.
// Waits for nothing. Returns the plan that it used. A user's loss needs its `user_kernels`.
Plan run(const Problem& problem, int device, void* stream, const Overrides& overrides = {},
         const UserKernels* user_kernels = nullptr);

// The first label out of range that a kernel has reported since the last one was taken. Only with
// `synchronize` does it wait, for every device in use. `current_stream` gives a device's stream.
std::optional<BadLabel> take_bad_label(bool synchronize, void* (*current_stream)(int32_t device));

// Whether any report is waiting. Costs a few loads.
bool has_bad_label();

// The CUDA version and the architectures that the kernels were compiled for.
std::string describe_build();

}  // namespace xent::cuda
