// One row as a kernel sees it: absorb its elements, finish, and ask for their outputs.
#pragma once

#include <type_traits>

#include "core/formula.h"
#include "core/label.h"
#include "core/steps.h"
#include "cuda/kernels.h"
#include "cuda/team.cuh"
#include "cuda/totals.cuh"

namespace xent::cuda {

// What a kernel is compiled for.
template <class LogitType, Profile kVariantProfile, class TargetType = LogitType>
struct Variant {
  using Logit = LogitType;
  using Target = TargetType;
  using Acc = Accumulator<Logit>;
  static constexpr Profile kProfile = kVariantProfile;
};

template <class V>
class Row {
 public:
  using Acc = typename V::Acc;
  using RowFormula = Formula<V::kProfile, Acc>;

  // A row that is not `present` lies past the end. Its threads only keep the others company.
  __device__ __forceinline__ Row(const Job& job, const Offsets& offsets, bool present,
                                 const Team& team)
      : problem_(job.problem), formula_(job.problem), offsets_(offsets), present_(present) {
    if (present) label_ = read_label<Acc>(problem_, offsets);
    if (label_.status == RowStatus::kBadLabel && problem_.computes_loss() && team.leads()) {
      sound(job.alarm, describe_bad_label(problem_, offsets));
    }
  }

  __device__ __forceinline__ bool kept() const { return label_.kept(); }
  __device__ __forceinline__ bool writes() const { return writes_; }

  // Starts the loads that `finish` needs. Call it while the row's own are in flight.
  template <class Index>
  __device__ __forceinline__ void prepare(const typename V::Logit* logits, Index class_stride) {
    if (label_.index >= 0) label_logit_ = logits[label_.index * class_stride];
    // Adding the zeros of a row that does not count would change nothing.
    writes_ = present_ && (kept() || !problem_.accumulate) && writes_output(problem_);
    if (present_) scale_ = output_scale<Acc>(problem_, offsets_);
  }

  template <int kCount>
  __device__ __forceinline__ void absorb(const Element<Acc> (&batch)[kCount]) {
    formula_.absorb(record_, batch);
  }

  __device__ __forceinline__ void finish(Team& team, Totals& totals) {
    team.merge(record_);
    summary_ = formula_.finish(record_, {widen(label_logit_), 0, label_.weight}, scale_);
    if (!present_ || !problem_.computes_loss() || !team.leads()) return;
    const Acc loss = label_.loss_given(summary_.loss);
    if (problem_.reduction == Reduction::kNone) {
      write(problem_.loss, offsets_.position, loss);
    } else {
      totals.loss += loss;
      totals.weight += label_.weight;
    }
  }

  // For a kept row's classes `first`, `first + step` and so on.
  template <int kCount>
  __device__ __forceinline__ void output(const Element<Acc> (&batch)[kCount], int first, int step,
                                         Acc (&values)[kCount]) const {
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = formula_.output(summary_, batch[i]);
    const auto to_label = static_cast<unsigned>(label_.index - first);
    if (V::kProfile != Profile::kDense && to_label < static_cast<unsigned>(kCount * step)) {
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (to_label == static_cast<unsigned>(i * step)) values[i] = summary_.label_output;
      }
    }
  }

 private:
  const Problem& problem_;
  const RowFormula formula_;
  const Offsets offsets_;
  const bool present_;
  bool writes_ = false;
  Label<Acc> label_;
  typename V::Logit label_logit_{};
  Acc scale_ = 0;
  typename RowFormula::RowRecord record_ = RowFormula::RowRecord::empty();
  Summary<Acc> summary_{};
};

}  // namespace xent::cuda
