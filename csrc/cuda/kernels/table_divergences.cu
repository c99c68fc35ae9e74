// The staged kernels for one kind of divergence with a DivergenceOptionSet.
#include "core/losses/divergence.h"
#include "cuda/kernels/contiguous.cuh"
#include "cuda/kernels/table.h"

namespace xent::cuda {
namespace {

template <class T, class Teacher, DivergenceOptionSet kOptions, Profile kProfile>
const void* instance() {
  constexpr bool kOn16Bit =
      sizeof(T) == 2 && sizeof(Teacher) == 2 && kOptions != DivergenceOptionSet::kCaps;
  using V = Variant<T, Divergence<kProfile, kOn16Bit, kOptions>, Teacher>;
  return reinterpret_cast<const void*>(contiguous_rows<V, Span::kBlock, true>);
}

template <class T, class Teacher, DivergenceOptionSet kOptions = DivergenceOptionSet::kStats>
const void* instance_for(Profile kind) {
  switch (kind) {
    case Profile::kForwardKl: return instance<T, Teacher, kOptions, Profile::kForwardKl>();
    case Profile::kReverseKl: return instance<T, Teacher, kOptions, Profile::kReverseKl>();
    default: return instance<T, Teacher, kOptions, Profile::kMixture>();
  }
}

template <class T>
const void* of_student(const Problem& problem, Profile kind) {
  if (options_of_divergence(problem) == DivergenceOptionSet::kCaps) {
    return instance_for<T, T, DivergenceOptionSet::kCaps>(kind);
  }
  switch (problem.target.dtype) {
    case DType::kFloat16: return instance_for<T, Half>(kind);
    case DType::kBFloat16: return instance_for<T, BFloat16>(kind);
    default: return instance_for<T, float>(kind);
  }
}

}  // namespace

const void* divergence_kernel_with_options(const Problem& problem, const Plan& plan) {
  switch (problem.logits.dtype) {
    case DType::kFloat16: return of_student<Half>(problem, plan.profile);
    case DType::kBFloat16: return of_student<BFloat16>(problem, plan.profile);
    default: return of_student<float>(problem, plan.profile);
  }
}

}  // namespace xent::cuda
