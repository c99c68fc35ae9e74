#include "cuda/kernels/table.cuh"

namespace xent::cuda {

template const void* walking_kernel<float>(const Problem&, const Plan&);

}  // namespace xent::cuda
