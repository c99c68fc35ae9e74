// Finds a kernel's address, for the launching code.
#pragma once

#include "cuda/job.h"

namespace xent::cuda {

// The kernel that walks the rows, for logits of type T.
template <class T>
const void* walking_kernel(const Problem& problem, const Plan& plan);

// The small kernels that run before and after the walk.
enum class Auxiliary : uint8_t {
  kCountLabels,  // with one block, it also does the work of kBeginForward
  kBeginForward,
  kCheckGuess,
  kEndForward,
};

const void* auxiliary_kernel(Auxiliary which, const Problem& problem);

// `walking_kernel` calls this, which is compiled apart to share the time.
const void* divergence_kernel_with_options(const Problem& problem, const Plan& plan);

}  // namespace xent::cuda
