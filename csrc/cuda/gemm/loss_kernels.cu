#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/kernel.cuh"

namespace xent::cuda {
namespace {

template <Profile kProfile, bool kStoresGradient = false>
const void* instance() {
  return reinterpret_cast<const void*>(linear_gemm<LossEpilogue<kProfile, kStoresGradient>>);
}

}  // namespace

const void* loss_kernel(const GemmPlan& plan) {
  if (plan.stores_gradient) {
    return plan.profile == Profile::kStats ? instance<Profile::kStats, true>()
                                           : instance<Profile::kFull, true>();
  }
  switch (plan.profile) {
    case Profile::kScaled: return instance<Profile::kScaled>();
    case Profile::kCapped: return instance<Profile::kCapped>();
    case Profile::kStats: return instance<Profile::kStats>();
    case Profile::kLogProbs: return instance<Profile::kLogProbs>();
    case Profile::kCappedLogProbs: return instance<Profile::kCappedLogProbs>();
    case Profile::kSmoothed: return instance<Profile::kSmoothed>();
    default: return instance<Profile::kFull>();
  }
}

}  // namespace xent::cuda
