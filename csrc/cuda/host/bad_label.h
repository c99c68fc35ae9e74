// The host's end of the channel through which kernels report a label out of range.
#pragma once

#include "cuda/job.h"

namespace xent::cuda {

// Returns the channel of the current device, whose index is `device`.
BadLabelChannel bad_label_channel(int device);

}  // namespace xent::cuda
