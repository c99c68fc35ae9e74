#include "cuda/kernels/table.cuh"

namespace xent::cuda {

template const void* walking_kernel<double>(const Problem&, const Plan&);

}  // namespace xent::cuda
