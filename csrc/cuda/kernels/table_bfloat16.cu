#include "cuda/kernels/table.cuh"

namespace xent::cuda {

template const void* walking_kernel<BFloat16>(const Problem&, const Plan&);

}  // namespace xent::cuda
