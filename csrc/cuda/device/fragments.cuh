// A fragment is the part of a row that one thread keeps in registers, for the register loss. Its
// block's part of the row is the classes in [start, end).
#pragma once

#include "cuda/device/pack.cuh"
#include "cuda/device/row.cuh"

namespace xent::cuda {

// A fragment of single elements, at any alignment. With Span::kAny a team has whole warps, and each
// warp takes one contiguous range of the row, so that its offsets are constants.
template <class V, Span kSpan, int kCount>
class ElementFragment {
 public:
  using Logit = typename V::Logit;
  using Acc = typename V::Acc;

  __device__ __forceinline__ ElementFragment(const Logit* logits, int start, int end,
                                             const Team<kSpan>& team)
      : step_(kSpan == Span::kWarp ? team.lanes() : kWarpSize),
        first_(start + (team.lane() & -step_) * kCount + (team.lane() & (step_ - 1))),
        left_(end - first_) {
    logits += first_;
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i)
      registers_[i] = has(i) ? logits[i * step_] : narrow<Logit>(-INFINITY);
  }

  __device__ __forceinline__ Acc max() const {
    Acc max = -INFINITY;
    XENT_UNROLL
    for (const Logit logit : registers_) max = Math<Acc>::max(widen(logit), max);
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
    return {widen(registers_[i]), 0, has(i) ? Acc{1} : Acc{0}, Element<Acc>::floor_if(has(i))};
  }

  const int step_;
  const int first_;
  const int left_;
  Logit registers_[kCount];
};

// A fragment of aligned packs, which takes half the instructions.
template <class V>
class PackFragment {
 public:
  using Logit = typename V::Logit;
  using Acc = typename V::Acc;

  __device__ __forceinline__ PackFragment(const Logit* logits, int start, int end,
                                          const Team<Span::kAny>& team)
      : step_(team.lanes() * kSize), first_(start + team.lane() * kSize), end_(end) {
    for_each_pack([&](int pack, int first) { registers_[pack][0].load_aligned(logits + first); });
  }

  __device__ __forceinline__ Acc max() const {
    Acc max = -INFINITY;
    for_each_pack(
        [&](int pack, int) { max = Math<Acc>::max(Pack<Logit>::max(registers_[pack]), max); });
    return max;
  }

  __device__ __forceinline__ void add_to(Row<V>& row) const {
    for_each_pack([&](int pack, int first) {
      Element<Acc> batch[kSize];
      XENT_UNROLL
      for (int i = 0; i < kSize; ++i) batch[i] = Element<Acc>::of(registers_[pack][0][i]);
      row.add(batch, first);
    });
  }

  __device__ __forceinline__ void write_output(const Row<V>& row, Logit* output) const {
    bool has_label = false;
    for_each_pack([&](int pack, int first) {
      Acc values[kSize];
      XENT_UNROLL
      for (int i = 0; i < kSize; ++i)
        values[i] = row.output(Element<Acc>::of(registers_[pack][0][i]));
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
    for (int pack = 0; pack < kPacksPerThread; ++pack) {
      if (first_ + pack * step_ < end_) visit(pack, first_ + pack * step_);
    }
  }

  const int step_;
  const int first_;
  const int end_;
  Pack<Logit> registers_[kPacksPerThread][1];
};

}  // namespace xent::cuda
