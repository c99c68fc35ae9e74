// Finds the compiled kernel for a plan. Each logit type has a source file, to compile in parallel.
#pragma once

#include "cuda/brief.cuh"
#include "cuda/contiguous.cuh"
#include "cuda/held.cuh"
#include "cuda/kernels.h"
#include "cuda/pointwise.cuh"
#include "cuda/strided.cuh"
#include "cuda/tiled.cuh"

namespace xent::cuda {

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

template <class V, Span kSpan, class Part>
const void* held_pass(const Plan& plan) {
  return plan.pass < Pass::kGradient ? reinterpret_cast<const void*>(held_forward<V, kSpan, Part>)
                                     : reinterpret_cast<const void*>(held_backward<V, kSpan, Part>);
}

template <class V, Span kSpan, int kMany>
const void* held_elements(const Plan& plan) {
  return plan.held == kMany ? held_pass<V, kSpan, HeldElements<V, kSpan, kMany>>(plan)
                            : held_pass<V, kSpan, HeldElements<V, kSpan, kFewHeld>>(plan);
}

template <class V>
const void* held_kernel(const Plan& plan) {
  if (plan.within_warp()) return held_elements<V, Span::kWarp, kHeldWithinWarp>(plan);
  if constexpr (V::kProfile != Profile::kFull) {
    if (plan.held > kHeldAcrossWarps) return held_pass<V, Span::kAny, HeldPacks<V>>(plan);
  }
  return held_elements<V, Span::kAny, kHeldAcrossWarps>(plan);
}

// Its work for each element dwarfs what a known span saves for each row.
template <class V>
const void* full_kernel(const Plan& plan) {
  return plan.kernel == Kernel::kTiled ? reinterpret_cast<const void*>(tiled_rows<V, Span::kAny>)
                                       : contiguous_kernel<V, Span::kAny>(plan);
}

template <class T, Profile kProfile>
const void* streamed_slices() {
  return reinterpret_cast<const void*>(
      contiguous_rows<Variant<T, kProfile, T, true>, Span::kAny, false>);
}

template <class T>
const void* slice_kernel(const Plan& plan) {
  if constexpr (sizeof(T) == 2) {
    if (plan.profile == Profile::kCapped) return streamed_slices<T, Profile::kCapped>();
  }
  if (plan.profile == Profile::kScaled) return streamed_slices<T, Profile::kScaled>();
  if (plan.profile == Profile::kFull) return streamed_slices<T, Profile::kFull>();
  return reinterpret_cast<const void*>(strided_rows<Variant<T, Profile::kGeneral, T, true>>);
}

template <class V, Span kSpan, int kUnits>
const void* brief_units(const Plan& plan) {
  return plan.in_packs
             ? reinterpret_cast<const void*>(brief_rows<V, kSpan, kUnits, true>)
             : reinterpret_cast<const void*>(brief_rows<V, kSpan, kUnits * kFewHeld, false>);
}

template <class V>
const void* brief_kernel(const Plan& plan) {
  if (!plan.within_warp()) return brief_units<V, Span::kBlock, kBriefUnits>(plan);
  switch (plan.held / (plan.in_packs ? kPackSize<typename V::Logit> : kFewHeld)) {
    case 1: return brief_units<V, Span::kWarp, 1>(plan);
    case 2: return brief_units<V, Span::kWarp, 2>(plan);
    default: return brief_units<V, Span::kWarp, kBriefUnits>(plan);
  }
}

template <class V>
const void* softmax_kernel(const Plan& plan) {
  if (plan.kernel == Kernel::kBrief) return brief_kernel<V>(plan);
  return plan.kernel == Kernel::kStrided ? reinterpret_cast<const void*>(strided_rows<V>)
                                         : tuned_kernel<V>(plan);
}

template <class T>
const void* pointwise_kernel(const Problem& problem, const Plan& plan) {
  return with_pointwise_loss(problem.function, [&](auto loss) {
    return plan.kernel == Kernel::kPlainPoints
               ? reinterpret_cast<const void*>(points<T, decltype(loss), true>)
               : reinterpret_cast<const void*>(points<T, decltype(loss), false>);
  });
}

// `compiled_profile` in geometry.cpp keeps a plan to what is here.
template <class T>
const void* walking_kernel(const Problem& problem, const Plan& plan) {
  using Wide = Accumulator<T>;
  if (problem.is_pointwise()) return pointwise_kernel<T>(problem, plan);
  if (is_softmax(plan.profile)) {
    return plan.profile == Profile::kSoftmax
               ? softmax_kernel<Variant<T, Profile::kSoftmax>>(plan)
               : softmax_kernel<Variant<T, Profile::kSoftmaxBackward>>(plan);
  }
  if (problem.is_slice()) return slice_kernel<T>(plan);
  if (plan.kernel == Kernel::kHeld) {
    if (plan.profile == Profile::kFull) return held_kernel<Variant<T, Profile::kFull>>(plan);
    return plan.profile == Profile::kLabel ? held_kernel<Variant<T, Profile::kLabel>>(plan)
                                           : held_kernel<Variant<T, Profile::kOnlySmoothed>>(plan);
  }
  if (plan.kernel == Kernel::kStrided) {
    return plan.profile == Profile::kLabel
               ? reinterpret_cast<const void*>(strided_rows<Variant<T, Profile::kLabel>>)
               : reinterpret_cast<const void*>(strided_rows<Variant<T, Profile::kGeneral>>);
  }
  if constexpr (sizeof(T) == 2) {
    if (plan.profile == Profile::kCapped) {
      return contiguous_kernel<Variant<T, Profile::kCapped>, Span::kBlock>(plan);
    }
  }
  const bool wide_targets = !problem.has_labels() && problem.target.dtype != problem.logits.dtype;
  switch (plan.profile) {
    case Profile::kLabel: return tuned_kernel<Variant<T, Profile::kLabel>>(plan);
    case Profile::kScaled:
      return contiguous_kernel<Variant<T, Profile::kScaled>, Span::kBlock>(plan);
    case Profile::kStats: return contiguous_kernel<Variant<T, Profile::kStats>, Span::kBlock>(plan);
    case Profile::kSmoothed: return tuned_kernel<Variant<T, Profile::kSmoothed>>(plan);
    case Profile::kSmoothedWeighted:
      return tuned_kernel<Variant<T, Profile::kSmoothedWeighted>>(plan);
    case Profile::kDense:
      return wide_targets ? tuned_kernel<Variant<T, Profile::kDense, Wide>>(plan)
                          : tuned_kernel<Variant<T, Profile::kDense>>(plan);
    default:
      return wide_targets ? full_kernel<Variant<T, Profile::kFull, Wide>>(plan)
                          : full_kernel<Variant<T, Profile::kFull>>(plan);
  }
}

}  // namespace xent::cuda
