#include "cuda/gemm/loss_instances.cuh"

namespace xent::cuda {

const void* tail_kernel(Profile profile) { return instance_for<Stored::kTail>(profile); }

}  // namespace xent::cuda
