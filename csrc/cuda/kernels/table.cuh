// Maps a plan to the kernel instantiation that runs it. Each logit type has its own source file, so
// that they compile in parallel.
#pragma once

#include "core/losses/cross_entropy.h"
#include "core/losses/divergence.h"
#include "core/losses/pointwise_losses.h"
#include "core/losses/softmax.h"
#include "cuda/kernels/contiguous.cuh"
#include "cuda/kernels/pointwise.cuh"
#include "cuda/kernels/register_loss.cuh"
#include "cuda/kernels/register_softmax.cuh"
#include "cuda/kernels/strided.cuh"
#include "cuda/kernels/table.h"
#include "cuda/kernels/tiled.cuh"

namespace xent::cuda {

template <class T, Profile kProfile, class Target = T, bool kForSlices = false>
using CrossEntropyVariant = Variant<T, CrossEntropy<kProfile>, Target, kForSlices>;

template <class V, Span kSpan>
const void* contiguous_kernel(const Plan& plan) {
  return plan.kernel == Kernel::kStaged
             ? reinterpret_cast<const void*>(contiguous_rows<V, kSpan, true>)
             : reinterpret_cast<const void*>(contiguous_rows<V, kSpan, false>);
}

template <class V>
const void* tuned_kernel(const Plan& plan) {
  if (plan.kernel == Kernel::kTiled) {
    return plan.lanes == 1 ? reinterpret_cast<const void*>(tiled_rows<V, Span::kThread>)
                           : reinterpret_cast<const void*>(tiled_rows<V, Span::kAny>);
  }
  return plan.within_warp() ? contiguous_kernel<V, Span::kWarp>(plan)
                            : contiguous_kernel<V, Span::kBlock>(plan);
}

template <class V, Span kSpan, class Fragment>
const void* register_loss_pass(const Plan& plan) {
  return plan.pass < Pass::kGradient
             ? reinterpret_cast<const void*>(register_loss_forward<V, kSpan, Fragment>)
             : reinterpret_cast<const void*>(register_loss_backward<V, kSpan, Fragment>);
}

template <class V, Span kSpan, int kMany>
const void* register_loss_in_elements(const Plan& plan) {
  return plan.per_thread == kMany
             ? register_loss_pass<V, kSpan, ElementFragment<V, kSpan, kMany>>(plan)
             : register_loss_pass<V, kSpan, ElementFragment<V, kSpan, kFewPerThread>>(plan);
}

template <class V>
const void* register_loss_kernel(const Plan& plan) {
  if (plan.within_warp())
    return register_loss_in_elements<V, Span::kWarp, kPerThreadWithinWarp>(plan);
  if constexpr (!V::Loss::kHasRunTimeOptions) {
    if (plan.per_thread > kPerThreadAcrossWarps)
      return register_loss_pass<V, Span::kAny, PackFragment<V>>(plan);
  }
  return register_loss_in_elements<V, Span::kAny, kPerThreadAcrossWarps>(plan);
}

// kFull is compiled only for Span::kAny, since its work for each element dwarfs what a known span
// saves for each row.
template <class V>
const void* full_kernel(const Plan& plan) {
  return plan.kernel == Kernel::kTiled ? reinterpret_cast<const void*>(tiled_rows<V, Span::kAny>)
                                       : contiguous_kernel<V, Span::kAny>(plan);
}

template <class T, Profile kProfile>
const void* streamed_slices() {
  return reinterpret_cast<const void*>(
      contiguous_rows<CrossEntropyVariant<T, kProfile, T, true>, Span::kAny, false>);
}

template <class T>
const void* slice_kernel(const Plan& plan) {
  if constexpr (sizeof(T) == 2) {
    if (plan.profile == Profile::kCapped) return streamed_slices<T, Profile::kCapped>();
  }
  if (plan.profile == Profile::kScaled) return streamed_slices<T, Profile::kScaled>();
  if (plan.profile == Profile::kFull) return streamed_slices<T, Profile::kFull>();
  return reinterpret_cast<const void*>(
      strided_rows<CrossEntropyVariant<T, Profile::kGeneral, T, true>>);
}

template <class T, Profile kProfile>
const void* contiguous_log_probs(const Plan& plan) {
  using Forward = Variant<T, CrossEntropy<kProfile>, T, true, LogProbsPass::kForward>;
  using Backward = Variant<T, CrossEntropy<kProfile>, T, true, LogProbsPass::kBackward>;
  if (plan.pass == Pass::kLoss) {
    return plan.within_warp()
               ? reinterpret_cast<const void*>(contiguous_rows<Forward, Span::kWarp, false>)
               : reinterpret_cast<const void*>(contiguous_rows<Forward, Span::kBlock, false>);
  }
  return plan.kernel == Kernel::kStaged
             ? reinterpret_cast<const void*>(contiguous_rows<Backward, Span::kBlock, true>)
             : reinterpret_cast<const void*>(contiguous_rows<Backward, Span::kAny, false>);
}

template <class T>
const void* log_probs_kernel(const Plan& plan) {
  if constexpr (sizeof(T) == 2) {
    if (plan.profile == Profile::kCappedLogProbs)
      return contiguous_log_probs<T, Profile::kCappedLogProbs>(plan);
  }
  if (plan.profile == Profile::kFull) return contiguous_log_probs<T, Profile::kFull>(plan);
  return plan.profile == Profile::kLogProbs ? contiguous_log_probs<T, Profile::kLogProbs>(plan)
                                            : slice_kernel<T>(plan);
}

template <class T, Profile kProfile, class Teacher = T>
using DivergenceVariant =
    Variant<T, Divergence<kProfile, sizeof(Teacher) == 2 && kProfile != Profile::kAnyDivergence>,
            Teacher>;

template <class T>
const void* divergence_kernel(const Problem& problem, const Plan& plan) {
  using Any = DivergenceVariant<T, Profile::kAnyDivergence>;
  if (plan.kernel == Kernel::kStrided) return reinterpret_cast<const void*>(strided_rows<Any>);
  if (plan.profile != Profile::kAnyDivergence &&
      options_of_divergence(problem) != DivergenceOptionSet::kNone) {
    return divergence_kernel_with_options(problem, plan);
  }
  if constexpr (sizeof(T) < 8) {
    switch (plan.profile) {
      case Profile::kForwardKl:
        return contiguous_kernel<DivergenceVariant<T, Profile::kForwardKl>, Span::kBlock>(plan);
      case Profile::kReverseKl:
        return contiguous_kernel<DivergenceVariant<T, Profile::kReverseKl>, Span::kBlock>(plan);
      case Profile::kMixture:
        return contiguous_kernel<DivergenceVariant<T, Profile::kMixture>, Span::kBlock>(plan);
      default: break;
    }
  }
  using WithWideTeacher = DivergenceVariant<T, Profile::kAnyDivergence, Accumulator<T>>;
  return problem.target.dtype == problem.logits.dtype
             ? contiguous_kernel<Any, Span::kAny>(plan)
             : contiguous_kernel<WithWideTeacher, Span::kAny>(plan);
}

template <class V, Span kSpan, int kUnits>
const void* register_softmax_in_units(const Plan& plan) {
  return plan.in_packs ? reinterpret_cast<const void*>(register_softmax<V, kSpan, kUnits, true>)
                       : reinterpret_cast<const void*>(
                             register_softmax<V, kSpan, kUnits * kFewPerThread, false>);
}

template <class V>
const void* register_softmax_kernel(const Plan& plan) {
  if (!plan.within_warp()) return register_softmax_in_units<V, Span::kBlock, kSoftmaxUnits>(plan);
  switch (plan.per_thread / (plan.in_packs ? kPackSize<typename V::Logit> : kFewPerThread)) {
    case 1: return register_softmax_in_units<V, Span::kWarp, 1>(plan);
    case 2: return register_softmax_in_units<V, Span::kWarp, 2>(plan);
    default: return register_softmax_in_units<V, Span::kWarp, kSoftmaxUnits>(plan);
  }
}

template <class V>
const void* softmax_kernel(const Plan& plan) {
  if (plan.kernel == Kernel::kRegisterSoftmax) return register_softmax_kernel<V>(plan);
  return plan.kernel == Kernel::kStrided ? reinterpret_cast<const void*>(strided_rows<V>)
                                         : tuned_kernel<V>(plan);
}

template <class T>
const void* pointwise_kernel(const Problem& problem, const Plan& plan) {
  return with_pointwise_loss(problem, [&](auto loss) {
    return plan.kernel == Kernel::kPlainPoints
               ? reinterpret_cast<const void*>(points<T, decltype(loss), true>)
               : reinterpret_cast<const void*>(points<T, decltype(loss), false>);
  });
}

// `compiled_profile` in geometry.cpp keeps plans to the instantiations that are here.
template <class T>
const void* walking_kernel(const Problem& problem, const Plan& plan) {
  using Wide = Accumulator<T>;
  if (problem.is_pointwise()) return pointwise_kernel<T>(problem, plan);
  if (is_softmax(plan.profile)) {
    return plan.profile == Profile::kSoftmax ? softmax_kernel<Variant<T, Softmax>>(plan)
                                             : softmax_kernel<Variant<T, SoftmaxBackward>>(plan);
  }
  if (problem.is_divergence()) return divergence_kernel<T>(problem, plan);
  if (problem.extras.gives_log_probs) return log_probs_kernel<T>(plan);
  if (problem.is_slice()) return slice_kernel<T>(plan);
  if (plan.kernel == Kernel::kRegisterLoss) {
    if (plan.profile == Profile::kFull)
      return register_loss_kernel<CrossEntropyVariant<T, Profile::kFull>>(plan);
    return plan.profile == Profile::kLabel
               ? register_loss_kernel<CrossEntropyVariant<T, Profile::kLabel>>(plan)
               : register_loss_kernel<CrossEntropyVariant<T, Profile::kOnlySmoothed>>(plan);
  }
  if (plan.kernel == Kernel::kStrided) {
    return plan.profile == Profile::kLabel
               ? reinterpret_cast<const void*>(
                     strided_rows<CrossEntropyVariant<T, Profile::kLabel>>)
               : reinterpret_cast<const void*>(
                     strided_rows<CrossEntropyVariant<T, Profile::kGeneral>>);
  }
  if constexpr (sizeof(T) == 2) {
    if (plan.profile == Profile::kCapped) {
      return contiguous_kernel<CrossEntropyVariant<T, Profile::kCapped>, Span::kBlock>(plan);
    }
  }
  const bool wide_targets = !problem.has_labels() && problem.target.dtype != problem.logits.dtype;
  switch (plan.profile) {
    case Profile::kLabel: return tuned_kernel<CrossEntropyVariant<T, Profile::kLabel>>(plan);
    case Profile::kScaled:
      return contiguous_kernel<CrossEntropyVariant<T, Profile::kScaled>, Span::kBlock>(plan);
    case Profile::kStats:
      return contiguous_kernel<CrossEntropyVariant<T, Profile::kStats>, Span::kBlock>(plan);
    case Profile::kSmoothed: return tuned_kernel<CrossEntropyVariant<T, Profile::kSmoothed>>(plan);
    case Profile::kSmoothedWeighted:
      return tuned_kernel<CrossEntropyVariant<T, Profile::kSmoothedWeighted>>(plan);
    case Profile::kDense:
      return wide_targets ? tuned_kernel<CrossEntropyVariant<T, Profile::kDense, Wide>>(plan)
                          : tuned_kernel<CrossEntropyVariant<T, Profile::kDense>>(plan);
    default:
      return wide_targets ? full_kernel<CrossEntropyVariant<T, Profile::kFull, Wide>>(plan)
                          : full_kernel<CrossEntropyVariant<T, Profile::kFull>>(plan);
  }
}

}  // namespace xent::cuda
