// A softmax, or its backward pass, on contiguous rows that are at least one vector long and fit L1.
// It converts dtypes in registers, since the buffers of the other walks would take longer than such
// a row's arithmetic.
#pragma once

#include "core/element.h"
#include "core/loss.h"
#include "cpu/along_classes.h"

namespace xent::cpu::XENT_ISA {

template <class Loss, class T>
class RegisterSoftmax {
 public:
  static bool suits(const Problem& problem) {
    return problem.function != Function::kLogsumexp && problem.layout.rank == 1 &&
           problem.logits.class_stride == 1 && problem.output.class_stride == 1 &&
           (!problem.has_dense_target() || problem.target.class_stride == 1) &&
           problem.classes >= kWidth && problem.classes <= kMostKeptTerms;
  }

  explicit RegisterSoftmax(const Problem& problem)
      : problem_(problem),
        last_(problem.classes - kWidth),
        loose_(problem.classes / kWidth * kWidth) {}

  void walk(int64_t first, int64_t end) {
    const Formula<Loss, V> formula(problem_);
    const Upstream<V> unit{splat<V>(1), V{}, V{}};
    for (int64_t index = first; index < end; ++index) {
      const Offsets offsets = advance({}, problem_.layout.axes[0].strides, index);
      const Row row{problem_.logits.as<T>() + offsets.logits,
                    problem_.target.as<T>() + offsets.target};
      const Summary<V> summary = formula.summarise(sum(formula, row), Element<V>::of(V{}), unit);
      T* output = problem_.output.as<T>() + offsets.output;
      if (Loss::kOutputIsScaledTerm && problem_.function == Function::kSoftmax) {
        fill(output, [&](int slot, int) XENT_INLINE_LAMBDA {
          return load(terms_ + slot) * summary.scale_over_sum;
        });
      } else {
        fill(output,
             [&](int, int at) XENT_INLINE_LAMBDA { return formula.output(summary, row.at(at)); });
      }
    }
  }

 private:
  using Acc = Accumulator<T>;
  using V = Vector<Acc>;
  using RowRecord = typename Formula<Loss, V>::RowRecord;
  static constexpr int kWidth = kLanes<Acc>;
  static constexpr int kBatch = 4;

  struct Row {
    const T* logits;
    const T* targets;

    XENT_INLINE Element<V> at(int index) const {
      Element<V> element = Element<V>::of(load_wide(logits + index));
      if constexpr (Loss::kMayReadTargets) element.target = load_wide(targets + index);
      return element;
    }
  };

  XENT_INLINE bool has_loose_end() const { return loose_ != last_ + kWidth; }

  XENT_INLINE RowRecord sum(const Formula<Loss, V>& formula, const Row& row) {
    RowRecord record = RowRecord::empty();
    if constexpr (RowRecord::kUsesMax) formula.make_room_for(record, max_of(row));
    const auto add = [&](const auto& batch, int slot) XENT_INLINE_LAMBDA {
      const auto keep = [&](const auto& terms) XENT_INLINE_LAMBDA {
        XENT_UNROLL
        for (const V& term : terms) store(terms_ + std::exchange(slot, slot + kWidth), term);
      };
      formula.add(record, batch, keep, nullptr);
    };
    int index = 0;
    for (; index + kBatch * kWidth <= loose_; index += kBatch * kWidth) {
      Element<V> batch[kBatch];
      XENT_UNROLL
      for (int i = 0; i < kBatch; ++i) batch[i] = row.at(index + i * kWidth);
      add(batch, index);
    }
    for (; index < loose_; index += kWidth) {
      const Element<V> batch[] = {row.at(index)};
      add(batch, index);
    }
    if (has_loose_end()) {  // the last vector overlaps the one before, so mask the repeated lanes
      Element<V> batch[] = {row.at(last_)};
      const auto is_new = count_from<Acc>(last_) >= loose_;
      batch[0].logit = is_new ? batch[0].logit : splat<V>(-INFINITY);
      batch[0].target = is_new ? batch[0].target : V{};
      add(batch, loose_);
    }
    record.add_sums_across(Lanes<Acc>{});
    return record;
  }

  XENT_INLINE V max_of(const Row& row) const {
    V even = Math<V>::max(row.at(last_).logit, lowest<V>());
    V odd = even;  // two chains, to hide the latency of a max
    for (int index = 0; index < last_; index += 2 * kWidth) {
      even = Math<V>::max(row.at(index).logit, even);
      odd = Math<V>::max(row.at(std::min(index + kWidth, last_)).logit, odd);
    }
    return Lanes<Acc>{}.max(Math<V>::max(even, odd));
  }

  // Writes `value_at(index in terms_, first class)` for each vector of the row. The overlapping
  // last vector goes first, so that its masked lanes are overwritten.
  template <class ValueAt>
  XENT_INLINE void fill(T* output, const ValueAt& value_at) const {
    const int loose = loose_;
    if (has_loose_end()) store_narrow(output + last_, value_at(loose, last_));
    for (int index = 0; index < loose; index += kWidth) {
      store_narrow(output + index, value_at(index, index));
    }
  }

  const Problem& problem_;
  const int last_;   // where the vector that ends the row starts
  const int loose_;  // where the whole vectors end
  alignas(64) Acc terms_[Loss::kOutputIsScaledTerm ? kMostKeptTerms : 1];
};

// Returns false, with nothing done, if the problem does not suit.
template <class Loss>
bool try_register_softmax(const Problem& problem, int64_t first, int64_t end) {
  bool suits = false;
  with_floats(problem.logits, [&](auto* logits) {
    using T = std::remove_pointer_t<decltype(logits)>;
    if constexpr (kConverts16Bit || !kIs16Bit<T>) {
      suits = RegisterSoftmax<Loss, T>::suits(problem);
      if (suits) RegisterSoftmax<Loss, T>(problem).walk(first, end);
    }
  });
  return suits;
}

}  // namespace xent::cpu::XENT_ISA
