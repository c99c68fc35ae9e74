// Runs a call on the device that its input is on.
#pragma once

#include <string>

#include "binding/calls.h"

namespace xent::binding {

// Python allocates every tensor, since an out-of-memory error raised inside torch's stable ABI
// loses its type. These need no GIL.
void run(const LossOnLogitsCall& call);
void run(const PointwiseCall& call);
void run(const SoftmaxCall& call);
void run(const GemmForwardCall& call);
void run(const GemmBackwardCall& call);
void run(const GemmLogitsCall& call);
void run(const TailForwardCall& call);
void run(const TailBackwardCall& call);
void run(const WeightConversionCall& call);
void run(const InputProductCall& call);
void run(const WeightProductCall& call);
void run(const BiasProductCall& call);
void run(const SparseLogitsCall& call);
void run(const SparseInputCall& call);
void run(const SparseWeightCall& call);
void run(const IdsCall& call);
void run(const IdSoftmaxCall& call);
void run(const SegmentCall& call);
void run(const NarrowingCall& call);
void run(const InputScalingCall& call);
void run(const RoundingCall& call);  // only on a GPU

// Loads the kernels that NVRTC has compiled for a user's loss, and for that GPU's architecture.
cuda::UserKernels load_user_kernels(const std::string& cubin, int32_t device);

// Throws for a label out of range that a GPU has reported (see cuda/host/run.h).
void raise_bad_label(bool synchronize);

}  // namespace xent::binding
