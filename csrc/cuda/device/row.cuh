// One thread's view of one row: its label, its record and its results. A kernel has it absorb the
// row's elements, calls `finish` to merge across the team, and then asks it for each element's
// output.
#pragma once

#include "core/element.h"
#include "core/label.h"
#include "core/loss.h"
#include "core/row_arrays.h"
#include "core/slice.h"
#include "core/steps.h"
#include "cuda/device/team.cuh"
#include "cuda/device/totals.cuh"
#include "cuda/job.h"

namespace xent::cuda {

// A kernel for log-probabilities is compiled for one pass, since both would spill registers.
enum class LogProbsPass : uint8_t { kNone, kForward, kBackward };

// The template argument of every kernel over rows: the dtypes, and the loss type.
template <class LogitType, class LossType, class TargetType = LogitType, bool kForSlices = false,
          LogProbsPass kPass = LogProbsPass::kNone>
struct Variant {
  using Logit = LogitType;
  using Target = TargetType;
  using Acc = Accumulator<Logit>;
  using Loss = LossType;
  static constexpr bool kSliced = kForSlices;
  static constexpr LogProbsPass kLogProbsPass = kPass;
  static constexpr bool kMayGiveLogProbs =
      kPass != LogProbsPass::kNone || (kSliced && Loss::kIsGeneral);

  static constexpr bool kMayScaleRows =
      std::is_same_v<Logit, Half> && Loss::kMayUseRowArrays && kPass == LogProbsPass::kNone;

  static __device__ __forceinline__ bool computes_loss(const Problem& problem) {
    return kPass == LogProbsPass::kNone ? problem.computes_loss() : kPass == LogProbsPass::kForward;
  }

  static __device__ __forceinline__ int first_class(const Problem& problem) {
    return kSliced ? problem.extras.first_class : 0;
  }

  static __device__ __forceinline__ const Acc* weights(const Problem& problem) {
    return static_cast<const Acc*>(problem.weight) + first_class(problem);
  }
};

// Loads a row's label. Kernels do this early, since the row's other loads depend on it.
template <class V>
__device__ __forceinline__ int64_t fetch_label(const Problem& problem, int64_t offset,
                                               bool present) {
  if (!reads_labels<typename V::Loss>(problem) || !present) return problem.ignore_index;
  return read_integer(problem.target, offset);
}

template <class V>
class Row {
 public:
  using Acc = typename V::Acc;
  using RowFormula = Formula<typename V::Loss, Acc>;

  // A row that is not `present` lies past the last. Its threads only take part in barriers and
  // shuffles.
  __device__ __forceinline__ Row(const Job& job, const RowFormula& formula,
                                 const Output<Acc>& output, int64_t index, bool present,
                                 int64_t label)
      : job_(job),
        formula_(own_formula(job, formula, index, present)),
        output_(output),
        index_(index),
        present_(present) {
    if (reads_labels<typename V::Loss>(problem())) {
      label_ = interpret_label<Acc>(problem(), label);
      if constexpr (V::kSliced) label_ = label_.within_slice(problem());
    } else if (present) {
      label_ = no_label<Acc>(problem());
    }
  }

  __device__ __forceinline__ bool kept() const { return label_.kept(); }
  __device__ __forceinline__ int label() const { return label_.index; }
  __device__ __forceinline__ Acc weight() const { return label_.weight; }

  __device__ __forceinline__ bool sums() const {
    return kept() && (!V::kSliced || V::computes_loss(problem()));
  }

  // An ignored row's output is zeros, which need no write if they would be added.
  __device__ __forceinline__ bool writes() const {
    return output_.wanted && (kept() || (present_ && !problem().accumulate));
  }

  // Loads the label's logit and the sample weight.
  template <class Index>
  __device__ __forceinline__ void fetch(const typename V::Logit* logits, Index class_stride) {
    if (label_.index >= 0) label_logit_ = logits[label_.index * class_stride];
    const Acc sign = V::kMayGiveLogProbs ? sign_of_result<Acc>(problem().extras) : 1;
    if (V::Loss::kMayUseRowArrays) sample_weight_ = own_value(arrays().sample_weight, sign);
  }

  // Starts the loads that `finish` needs. Call it while the row's own are in flight.
  template <class Index>
  __device__ __forceinline__ void prepare(const typename V::Logit* logits, Index class_stride) {
    fetch(logits, class_stride);
    scale_ = output_.scale;
    if (scales_each_row(problem()) && kept()) scale_ = scale_of_row<Acc>(problem(), offsets());
  }

  // Writes −inf over the label's logit, in a copy of the row that no other thread reads. That hides
  // its term without a comparison for every element. Call it after `prepare`.
  __device__ __forceinline__ void mask_label(typename V::Logit* copy, int class_stride) {
    static_assert(V::Loss::kOutputIsScaledTerm, "other losses need the label's logit there");
    if (label_.index < 0) return;
    record_.max = Math<Acc>::max(widen(label_logit_), record_.max);
    write(copy, label_.index * class_stride, static_cast<Acc>(-INFINITY));
  }

  __device__ __forceinline__ void make_room_for(Acc logit) {
    formula_.make_room_for(record_, logit);
  }

  // These three take the classes `first`, `first + step` and so on. `add` needs a `make_room_for`
  // first, and `absorb` does both.
  template <int kCount>
  __device__ __forceinline__ void add(const Element<Acc> (&batch)[kCount], int first) {
    const auto position = static_cast<unsigned>(label_.index - first);
    const auto hide_label = [&](Acc(&terms)[kCount]) {
      if constexpr (!V::Loss::kMayHaveLabels) return;
      if (XENT_SELDOM(position < kCount)) hide(terms, position, 1);
    };
    formula_.add(record_, batch, hide_label, classes_from(first, 1));
  }

  template <int kCount>
  __device__ __forceinline__ void add(const Element<Acc> (&batch)[kCount], int first, int step) {
    const auto hide_label = [&](Acc(&terms)[kCount]) { hide(terms, label_.index - first, step); };
    formula_.add(record_, batch, hide_label, classes_from(first, step));
  }

  // Like `add`, and quicker unless the batch has the label or may have the row's max.
  template <int kCount>
  __device__ __forceinline__ void add_quickly(const Element<Acc> (&batch)[kCount], int first,
                                              bool is_below_max) {
    if (XENT_SELDOM(!is_below_max || static_cast<unsigned>(label_.index - first) < kCount)) {
      add(batch, first, 1);
    } else {
      formula_.add_below_max(record_, batch);
    }
  }

  template <bool kLabelIsMasked = false, int kCount>
  __device__ __forceinline__ void absorb(const Element<Acc> (&batch)[kCount], int first, int step) {
    const auto hide_label = [&](Acc(&terms)[kCount]) {
      if (V::Loss::kMayHaveLabels && !kLabelIsMasked) hide(terms, label_.index - first, step);
    };
    formula_.absorb(record_, batch, hide_label, classes_from(first, step));
  }

  template <Span kSpan>
  __device__ __forceinline__ void finish(Team<kSpan>& team, Totals& totals) {
    // A block's threads agree on whether their row counts, so together they can skip the merge.
    if (kSpan != Span::kBlock || kept()) {
      if (!V::kSliced || V::computes_loss(problem())) {
        // The merge must wait for the label's logit, which another thread may overwrite after it.
        if (V::Loss::kMayHaveLabels && kSpan != Span::kThread) make_room_for(at_label().logit);
        team.merge(record_, formula_.rate());
      }
      // In forward, the stored record is read and then replaced, so only one thread may do it.
      if (V::kSliced && kept() && (team.leads() || !V::computes_loss(problem()))) join_slices();
      rescale(scale_);
    }
    if constexpr (V::kMayScaleRows) {
      if (arrays().row_scales != nullptr) scale_row(team.leads() && present_);
    }
    if (!team.leads() || !present_ || !V::computes_loss(problem())) return;
    const Acc value = row_results();
    if (V::kLogProbsPass != LogProbsPass::kNone || problem().reduction == Reduction::kNone) {
      write(problem().loss, offsets().position, value);
    } else {
      totals.loss += value;
      totals.weight += weight();
    }
  }

  // Returns the loss, writes the row's stats, and reports a label out of range. Only one thread of
  // the team calls it.
  __device__ __forceinline__ Acc row_results() const {
    if (label_.status == RowStatus::kBadLabel) report_bad_label(job_, index_);
    const Acc loss = formula_.loss(record_, summary_, at_label());
    if constexpr (!V::Loss::kMayUseRowArrays) return label_.loss_given(loss);
    if (arrays().bare_loss != nullptr && present_) {
      write_bare_loss(arrays(), offsets().position, kept() ? loss : 0);
    }
    if constexpr (V::Loss::kMayKeepStats) {
      if (arrays().argmax != nullptr && present_) {
        const RowStats<Acc> stats{formula_.logsumexp(summary_), formula_.entropy(summary_),
                                  record_.argmax.index()};
        write_stats(arrays(), offsets().position, kept() ? stats : RowStats<Acc>{});
      }
    }
    return label_.loss_given(loss * sample_weight_);
  }

  // A team that holds its row in registers calls `share_max`, then `add` with every batch, then
  // `share_sums`. That replaces `absorb` and `finish`.
  template <Span kSpan>
  __device__ __forceinline__ void share_max(Acc own, Team<kSpan>& team) {
    auto largest = MaxOnly<Acc>::empty();
    largest.merge({own});
    largest.merge({at_label().logit});  // as in `finish`
    team.merge(largest);
    record_.max = formula_.value_of(largest.max);
  }

  template <Span kSpan>
  __device__ __forceinline__ void share_sums(Team<kSpan>& team) {
    const Acc max = record_.max;
    SumsOnly<typename RowFormula::RowRecord> sums{record_};
    team.merge(sums);
    record_ = sums.record;
    record_.max = max;
    rescale(0);
  }

  // Computes the summary for an upstream gradient of `scale`, once the row has been summed.
  __device__ __forceinline__ void rescale(Acc scale) {
    Upstream<Acc> upstream{scale * sample_weight_, 0, 0};
    if constexpr (V::Loss::kMayKeepStats) {
      upstream.logsumexp = own_value(arrays().logsumexp_upstream, 0);
      upstream.entropy = own_value(arrays().entropy_upstream, 0);
    }
    summary_ = formula_.summarise(record_, at_label(), upstream);
  }

  // A walk writes these for every class of a kept row, and then `label_output` over the label's.
  template <int kCount>
  __device__ __forceinline__ void outputs(const Element<Acc> (&batch)[kCount],
                                          Acc (&values)[kCount]) const {
    formula_.outputs(summary_, batch, values);
  }

  __device__ __forceinline__ Acc output(const Element<Acc>& element) const {
    return formula_.output(summary_, element);
  }

  __device__ __forceinline__ Acc label_output() const {
    return formula_.label_output(summary_, at_label());
  }

  // A block would otherwise hold its shared memory while `write_id_entries` waits for these.
  __device__ __forceinline__ void prefetch_id_entries(int lane) const {
    const IdEntries& entries = problem().extras.entries;
    if (lane >= entries.count || !kept()) return;
    const int64_t at = offsets().position * entries.count + lane;
    prefetch_to_l1(entries.classes + at);
    prefetch_to_l1(static_cast<const Acc*>(entries.values) + at);
  }

  // Overwrites the outputs of several ids, among the `length` classes from `first` on. The team
  // must have written all of those from this block.
  template <Span kSpan>
  __device__ __forceinline__ void write_id_entries(const Team<kSpan>& team, int first,
                                                   int length) const {
    if (!V::kMayGiveLogProbs || problem().extras.entries.count == 0) return;
    team.sync();
    if (!kept()) return;
    const Offsets row = offsets();
    const Operand& output = problem().output;
    for_each_id_entry<Acc>(problem().extras, row.position, first, length, team.lane(), team.lanes(),
                           [&](int index, Acc value) {
                             write(output.as<typename V::Logit>(),
                                   row.output + (first + index) * output.class_stride, value);
                           });
  }

 private:
  // Only a row of log-probabilities may have a temperature, and so needs a copy of the formula.
  using OwnFormula = std::conditional_t<V::kMayGiveLogProbs, RowFormula, const RowFormula&>;

  static __device__ __forceinline__ OwnFormula own_formula(const Job& job,
                                                           const RowFormula& formula,
                                                           [[maybe_unused]] int64_t index,
                                                           [[maybe_unused]] bool present) {
    if constexpr (V::kMayGiveLogProbs) {
      const RowArrays& arrays = job.problem.extras.rows;
      if (arrays.temperature != nullptr && present) {
        return formula.tempered(
            read_temperature<Acc>(arrays, job.problem.layout.locate(index).position));
      }
    }
    return formula;
  }

  __device__ __forceinline__ const Problem& problem() const { return job_.problem; }
  __device__ __forceinline__ Offsets offsets() const { return problem().layout.locate(index_); }

  __device__ __forceinline__ const RowArrays& arrays() const { return problem().extras.rows; }

  __device__ __forceinline__ Acc own_value(const void* array, Acc if_absent) const {
    return array != nullptr && kept() ? read_row(array, offsets().position, if_absent) : if_absent;
  }

  __device__ __forceinline__ Element<Acc> at_label() const {
    const bool known = label_.index >= 0 || label_is_from_slice_record_;
    return {known ? widen(label_logit_) : -INFINITY, 0, label_.weight,
            Element<Acc>::floor_if(known)};
  }

  __device__ __forceinline__ auto classes_from(int first, int step) const {
    first += V::first_class(problem());
    return [first, step](int i) { return first + i * step; };
  }

  __device__ __forceinline__ void scale_row(bool writes_scale) {
    const Acc signed_mass = own_value(arrays().signed_masses, 0);
    const Acc scale = summary_.fit_to_float16(
        formula_.bound_on_outputs(record_, summary_, at_label(), signed_mass));
    if (writes_scale) write_row_scale(arrays(), offsets().position, kept() ? scale : 0);
  }

  __device__ __forceinline__ void join_slices() {
    SliceRecord<typename RowFormula::RowRecord, Acc> whole{record_, at_label().logit};
    whole.join(problem(), offsets().position, formula_.rate());
    record_ = whole.record;
    label_logit_ = narrow<typename V::Logit>(whole.label_logit);
    label_is_from_slice_record_ = problem().has_labels();
  }

  template <int kCount>
  static __device__ __forceinline__ void hide(Acc (&terms)[kCount], int position, int step) {
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) terms[i] = position == i * step ? 0 : terms[i];
  }

  static __device__ __noinline__ void report_bad_label(const Job& job, int64_t index) {
    const BadLabel report = describe_bad_label(job.problem, job.problem.layout.locate(index));
    const BadLabelChannel& channel = job.bad_label;
    if (atomicExch(channel.claimed, 1) != 0) return;
    channel.slot->report = report;
    __threadfence_system();  // the host must see the report before the flag
    *static_cast<volatile int*>(&channel.slot->full) = 1;
  }

  const Job& job_;
  OwnFormula formula_;
  const Output<Acc>& output_;
  const int64_t index_;
  const bool present_;
  Label<Acc> label_;
  typename V::Logit label_logit_{};
  bool label_is_from_slice_record_ = false;
  Acc scale_ = 0;
  Acc sample_weight_ = 1;
  typename RowFormula::RowRecord record_ = RowFormula::RowRecord::empty();
  Summary<Acc> summary_{};
};

}  // namespace xent::cuda
