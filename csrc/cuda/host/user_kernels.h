// The two variants of the pointwise kernel that NVRTC has compiled for a user's loss.
#pragma once

#include <string>

#include "cuda/job.h"

namespace xent::cuda {

// Each is a CUkernel, which serves every device of the architecture that it was compiled for.
struct UserKernels {
  void* plain = nullptr;
  void* general = nullptr;
};

// The code stays loaded, since a CUDA graph may refer to it at any later time.
UserKernels load_user_kernels(const std::string& cubin);

// Queues the variant that the job's plan names on `stream`, a cudaStream_t of the current device.
void launch_user_kernel(const UserKernels& kernels, Job job, int multiprocessors, void* stream);

}  // namespace xent::cuda
