#include "cuda/gemm/loss_instances.cuh"

namespace xent::cuda {

const void* loss_kernel(const GemmPlan& plan) {
  if (plan.stored == Stored::kLogits) return logits_kernel(plan.profile);
  if (plan.stored == Stored::kTail) return tail_kernel(plan.profile);
  if (plan.stored == Stored::kExponentials)
    return instance_for<Stored::kExponentials>(plan.profile);
  return plan.profile == Profile::kStats ? instance<Profile::kStats, Stored::kGradient>()
                                         : instance<Profile::kFull, Stored::kGradient>();
}

}  // namespace xent::cuda
