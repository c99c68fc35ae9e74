// Sums a contiguous row in an order that follows from its length and its team's size alone, so that
// a row's log-probabilities have the same bits wherever it lies in memory.
//
// A PackWalk starts its packs at an aligned address. This walk starts them at a fixed class, and
// shifts the bytes into place if that is not aligned. A warp also shares its max, so few packs
// reach it. Only those pay for counting the peaks and for the argmax.
#pragma once

#include "cuda/device/pack.cuh"
#include "cuda/device/row.cuh"

namespace xent::cuda {

template <class V>
struct FixedOrderWalk {
  using Logit = typename V::Logit;
  using Acc = typename V::Acc;
  static constexpr int kSize = kPackSize<Logit>;
  static constexpr int kDepth = 4;

  const Logit* logits;
  int length;
  int alignment;
  int lane;
  int lanes;

  __device__ __forceinline__ void absorb(Row<V>& row) const {
    if (!row.sums()) return;
    // At least a pack is loose at each end, so a shifted load stays within the row.
    const auto run = Peeled<Logit>::with_margins(length, alignment);
    if (misalignment(logits) == 0) {
      absorb_packs<true>(row, run);
    } else {
      absorb_packs<false>(row, run);
    }
    XENT_NO_UNROLL
    for (int i = lane; i < run.loose; i += lanes) {
      const int index = run.loose_index(i);
      const Element<Acc> batch[] = {Element<Acc>::of(read<Acc>(logits, index))};
      row.absorb(batch, index, 1);
    }
  }

 private:
  // Past the row's end it loads the last pack again, which does not change the max.
  template <bool kAligned>
  __device__ __forceinline__ void absorb_packs(Row<V>& row, const Peeled<Logit>& run) const {
    auto largest = static_cast<Acc>(-INFINITY);
    XENT_NO_UNROLL
    for (int round = 0; round < run.packs; round += kDepth * lanes) {
      Pack<Logit> packs[kDepth];
      XENT_UNROLL
      for (int d = 0; d < kDepth; ++d) {
        const Logit* from = logits + run.pack_start(min(round + d * lanes + lane, run.packs - 1));
        kAligned ? packs[d].load_aligned(from) : packs[d].load_shifted(from, misalignment(logits));
      }
      Acc maxes[kDepth];
      XENT_UNROLL
      for (int d = 0; d < kDepth; ++d) {
        const Pack<Logit> one[] = {packs[d]};
        maxes[d] = Pack<Logit>::max(one);
        largest = Math<Acc>::max(maxes[d], largest);
      }
      if (lanes >= kWarpSize) largest = WarpGroup{}.max(largest);
      row.make_room_for(largest);

      XENT_UNROLL
      for (int d = 0; d < kDepth; ++d) {
        if (round + d * lanes + lane >= run.packs) break;
        Element<Acc> batch[kSize];
        XENT_UNROLL
        for (int i = 0; i < kSize; ++i) batch[i] = Element<Acc>::of(packs[d][i]);
        row.add_quickly(batch, run.pack_start(round + d * lanes + lane), maxes[d] < largest);
      }
    }
  }
};

}  // namespace xent::cuda
