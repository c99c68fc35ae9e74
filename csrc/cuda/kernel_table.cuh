// Finds the compiled kernel for a plan. Each logit type has a source file, to compile in parallel.
#pragma once

#include "cuda/contiguous.cuh"
#include "cuda/kernels.h"
#include "cuda/strided.cuh"
#include "cuda/tiled.cuh"

namespace xent::cuda {

template <class V>
const void* tuned_kernel(Kernel kernel) {
  if (kernel == Kernel::kTiled) return reinterpret_cast<const void*>(tiled_rows<V>);
  return kernel == Kernel::kStaged ? reinterpret_cast<const void*>(contiguous_rows<V, true>)
                                   : reinterpret_cast<const void*>(contiguous_rows<V, false>);
}

template <class T>
const void* walking_kernel(const Problem& problem, const Plan& plan) {
  if (plan.kernel == Kernel::kStrided) {
    return plan.profile == Profile::kLabel
               ? reinterpret_cast<const void*>(strided_rows<Variant<T, Profile::kLabel>>)
               : reinterpret_cast<const void*>(strided_rows<Variant<T, Profile::kGeneral>>);
  }
  switch (plan.profile) {
    case Profile::kLabel: return tuned_kernel<Variant<T, Profile::kLabel>>(plan.kernel);
    case Profile::kSmoothed: return tuned_kernel<Variant<T, Profile::kSmoothed>>(plan.kernel);
    case Profile::kSmoothedWeighted:
      return tuned_kernel<Variant<T, Profile::kSmoothedWeighted>>(plan.kernel);
    default:
      return problem.target.dtype == problem.logits.dtype
                 ? tuned_kernel<Variant<T, Profile::kDense>>(plan.kernel)
                 : tuned_kernel<Variant<T, Profile::kDense, Accumulator<T>>>(plan.kernel);
  }
}

}  // namespace xent::cuda
