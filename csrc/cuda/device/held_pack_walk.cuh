// A PackWalk over the staged part of two rows, and one more pack of each that a thread holds in
// registers (see `Plan::holds_pack`).
#pragma once

#include "cuda/device/pack_walk.cuh"

namespace xent::cuda {

template <class Walk>
struct HeldPackWalk {
  using Acc = typename Walk::Acc;
  using Logit = typename Walk::Logit;
  using TargetPack = Pack<typename Walk::Target, Walk::kSize>;

  const Walk& staged;
  int first_class;
  int index = -1;  // of the held pack's first element, or −1 if this thread has none
  Pack<Logit> logits[1]{};
  TargetPack targets[1]{};

  // Cuts a walk over global memory down to its first `length` elements, and loads this thread's
  // pack of the others if the row is `kept`.
  __device__ __forceinline__ HeldPackWalk(Walk& whole, int length, bool kept)
      : staged(whole), first_class(whole.first_class) {
    const int end = whole.length;
    whole.length = min(end, length);
    const int own = whole.length + whole.lane * Walk::kSize;
    if (own >= end) return;
    index = own;
    if (!kept) return;
    logits[0].load_aligned(whole.logits + own);
    targets[0].load_aligned(whole.targets + own);
  }

  __device__ __forceinline__ Element<Acc> largest() const {
    const Element<Acc> others = staged.largest();
    if (index < 0) return others;
    return {Math<Acc>::max(Pack<Logit>::max(logits), others.logit),
            Math<Acc>::max(TargetPack::max(targets), others.target)};
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_batch(const Visit& visit) const {
    staged.for_each_batch(visit);
    if (index < 0) return;
    Element<Acc> batch[Walk::kSize];
    XENT_UNROLL
    for (int i = 0; i < Walk::kSize; ++i) {
      batch[i] = Element<Acc>::of(logits[0][i]);
      batch[i].target = targets[0][i];
    }
    visit(batch, index);
  }

  template <int kCount>
  __device__ __forceinline__ void store(int at, const Acc (&values)[kCount], Logit* output) const {
    staged.store(at, values, output);
  }

  __device__ __forceinline__ void write_zeros(Logit* output) const {
    staged.write_zeros(output);
    if (index >= 0) Pack<Logit>{}.store_singly(output + index);
  }
};

// Returns the walk over a whole slice. If that holds a pack, `walk` becomes its staged part.
template <class V, bool kStaged, class Walk>
__device__ __forceinline__ decltype(auto) with_held_pack(Walk& walk,
                                                         [[maybe_unused]] const Plan& plan,
                                                         [[maybe_unused]] bool kept) {
  if constexpr (kStaged && V::Loss::kComparesRows && !V::Loss::kHasRunTimeOptions) {
    return HeldPackWalk<Walk>(walk, plan.staged, kept);
  } else {
    return (walk);
  }
}

}  // namespace xent::cuda
