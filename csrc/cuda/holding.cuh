// The two ways in which a thread keeps its part of a row in registers. The part lies among the
// classes from `start` to before `end`.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/row.cuh"

namespace xent::cuda {

// At any alignment. With Span::kAny a team has whole warps, and each takes one stretch of the row,
// so that its offsets are constants.
template <class V, Span kSpan, int kCount>
class HeldElements {
 public:
  using Logit = typename V::Logit;
  using Acc = typename V::Acc;

  __device__ __forceinline__ HeldElements(const Logit* logits, int start, int end,
                                          const Team<kSpan>& team)
      : step_(kSpan == Span::kWarp ? team.lanes() : kWarpSize),
        first_(start + (team.lane() & -step_) * kCount + (team.lane() & (step_ - 1))),
        left_(end - first_) {
    logits += first_;
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i)
      held_[i] = has(i) ? logits[i * step_] : narrow<Logit>(-INFINITY);
  }

  __device__ __forceinline__ Acc max() const {
    Acc max = -INFINITY;
    XENT_UNROLL
    for (const Logit logit : held_) max = Math<Acc>::max(widen(logit), max);
    return max;
  }

  __device__ __forceinline__ void add_to(Row<V>& row) const {
    Element<Acc> batch[kCount];
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) batch[i] = element(i);
    row.add(batch, first_, step_);
  }

  __device__ __forceinline__ void write_output(const Row<V>& row, Logit* output) const {
    output += first_;
    const Acc label_output = row.label_output();
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Acc value = row.output(element(i));
      const Acc chosen = row.label() - first_ == i * step_ ? label_output : value;
      if (has(i)) write(output, i * step_, row.kept() ? chosen : 0);
    }
  }

 private:
  __device__ __forceinline__ bool has(int i) const { return i * step_ < left_; }

  __device__ __forceinline__ Element<Acc> element(int i) const {
    return {widen(held_[i]), 0, has(i) ? Acc{1} : Acc{0}, Element<Acc>::floor_if(has(i))};
  }

  const int step_;
  const int first_;
  const int left_;
  Logit held_[kCount];
};

// For rows of whole, aligned packs, which take half the instructions.
template <class V>
class HeldPacks {
 public:
  using Logit = typename V::Logit;
  using Acc = typename V::Acc;

  __device__ __forceinline__ HeldPacks(const Logit* logits, int start, int end,
                                       const Team<Span::kAny>& team)
      : step_(team.lanes() * kSize), first_(start + team.lane() * kSize), end_(end) {
    for_each_pack([&](int pack, int first) { held_[pack][0].load_aligned(logits + first); });
  }

  __device__ __forceinline__ Acc max() const {
    Acc max = -INFINITY;
    for_each_pack([&](int pack, int) { max = Math<Acc>::max(Pack<Logit>::max(held_[pack]), max); });
    return max;
  }

  __device__ __forceinline__ void add_to(Row<V>& row) const {
    for_each_pack([&](int pack, int first) {
      Element<Acc> batch[kSize];
      XENT_UNROLL
      for (int i = 0; i < kSize; ++i) batch[i] = Element<Acc>::of(held_[pack][0][i]);
      row.add(batch, first);
    });
  }

  __device__ __forceinline__ void write_output(const Row<V>& row, Logit* output) const {
    bool has_label = false;
    for_each_pack([&](int pack, int first) {
      Acc values[kSize];
      XENT_UNROLL
      for (int i = 0; i < kSize; ++i) values[i] = row.output(Element<Acc>::of(held_[pack][0][i]));
      (row.kept() ? Pack<Logit>::rounded(values) : Pack<Logit>{}).store_aligned(output + first);
      has_label |= static_cast<unsigned>(row.label() - first) < kSize;
    });
    if (has_label) write(output, row.label(), row.label_output());
  }

 private:
  static constexpr int kSize = kPackSize<Logit>;

  template <class Visit>
  __device__ __forceinline__ void for_each_pack(const Visit& visit) const {
    XENT_UNROLL
    for (int pack = 0; pack < kHeldPacks; ++pack) {
      if (first_ + pack * step_ < end_) visit(pack, first_ + pack * step_);
    }
  }

  const int step_;
  const int first_;
  const int end_;
  Pack<Logit> held_[kHeldPacks][1];
};

}  // namespace xent::cuda
