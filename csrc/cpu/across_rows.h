// Walks a panel of rows at a time, with a row in each of a vector's lanes. This suits short rows
// and inner class axes, and vectorises what is done once a row too.
#pragma once

#include "core/element.h"
#include "core/loss.h"
#include "core/row_arrays.h"
#include "cpu/convert.h"
#include "cpu/walk.h"

namespace xent::cpu::XENT_ISA {

template <class Loss, class Acc>
class AcrossRows {
 public:
  explicit AcrossRows(const Problem& problem)
      : problem_(problem),
        strides_(problem.layout.axes[0].strides),
        formula_(problem),
        output_(Output<Acc>::of(problem)) {}

  double walk(int64_t first, int64_t end) {
    const int64_t line = problem_.layout.axes[0].size;
    double total = 0;
    for (; first < end; first += rows_) {
      // A panel stays within one line of the innermost axis, where rows are evenly spaced.
      rows_ = static_cast<int>(std::min({int64_t{kPanelRows}, end - first, line - first % line}));
      padded_ = round_up(rows_, kWidth);
      origin_ = problem_.layout.locate(first);
      read_labels();
      sum_classes();
      total += finish_rows();
      if (output_.wanted) write_output();
    }
    return total;
  }

 private:
  using V = Vector<Acc>;
  using RowRecord = typename Formula<Loss, V>::RowRecord;
  static constexpr int kWidth = kLanes<Acc>;
  static constexpr int kVectors = kPanelRows / kWidth;
  static constexpr int kBatch = 4;
  // The classes that are gathered at a time, to fit the L1 cache. A row no longer than this is
  // gathered only once.
  static constexpr int kDepth = 32;

  XENT_INLINE Run run_of(const Operand& array, int64_t start, int64_t stride, int index) const {
    return {array, start + index * array.class_stride, stride, rows_};
  }

  int read_classes(int first) {
    const int depth = std::min(kDepth, problem_.classes - first);
    for (int i = 0; i < depth; ++i) {
      logits_[i] = view<Acc>(run_of(problem_.logits, origin_.logits, strides_.logits, first + i),
                             padded_, 0, logit_buffers_[i]);
      if (reads_targets<Loss>(problem_)) {
        targets_[i] = view<Acc>(run_of(problem_.target, origin_.target, strides_.target, first + i),
                                padded_, 0, target_buffers_[i]);
      }
    }
    return depth;
  }

  XENT_INLINE Element<V> element(int first, int index, int row) const {
    Element<V> element = Element<V>::of(load(logits_[index] + row));
    if (reads_targets<Loss>(problem_)) element.target = load(targets_[index] + row);
    if (reads_weights<Loss>(problem_)) {
      element.weight = splat<V>(static_cast<const Acc*>(problem_.weight)[first + index]);
    }
    return element;
  }

  template <int kCount>
  XENT_INLINE void absorb(RowRecord& record, int first, int index, int row) const {
    Element<V> batch[kCount];
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) batch[i] = element(first, index + i, row);
    const auto hide_label = [&](V(&terms)[kCount]) XENT_INLINE_LAMBDA {
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        terms[i] = load(label_indices_ + row) == first + index + i ? V{} : terms[i];
      }
    };
    formula_.absorb(record, batch, hide_label, [&](int i) XENT_INLINE_LAMBDA {
      return Vector<Index<Acc>>{} + (first + index + i);
    });
  }

  void sum_classes() {
    for (int first = 0; first < problem_.classes; first += kDepth) {
      const int depth = read_classes(first);
      for (int row = 0; row < padded_; row += kWidth) {
        RowRecord part = RowRecord::empty();
        int index = 0;
        for (; index + kBatch <= depth; index += kBatch) absorb<kBatch>(part, first, index, row);
        if (index + 2 <= depth) absorb<2>(part, first, index, row);
        if (depth % 2 != 0) absorb<1>(part, first, depth - 1, row);
        merge_part(part, first, row / kWidth);
      }
    }
  }

  // Merges the record of kDepth classes into the row's, in two levels. Each small sum that is added
  // to a large one is rounded, and in a long row those errors could all point one way.
  XENT_INLINE void merge_part(RowRecord part, int first, int vector) {
    constexpr int kGroup = kDepth * kDepth;
    if (first % kGroup != 0) part.merge(groups_[vector], formula_.rate());
    const int end = first + kDepth;
    if (end % kGroup != 0 && end < problem_.classes) {
      groups_[vector] = part;
      return;
    }
    if (first >= kGroup) part.merge(records_[vector], formula_.rate());
    records_[vector] = part;
  }

  void read_labels() {
    // Local copies stay in registers, since the stores cannot alias them.
    const Problem problem = problem_;
    const Offsets strides = strides_;
    const int rows = rows_;
    Offsets offsets = origin_;
    for (int row = 0; row < round_up(rows, kWidth); ++row, offsets = advance(offsets, strides, 1)) {
      const Label<Acc> label = row < rows ? read_label<Acc>(problem, offsets) : Label<Acc>{};
      label_indices_[row] = label.index;
      kept_[row] = label.kept() ? 1 : 0;
      label_weights_[row] = label.weight;
      label_logits_[row] = read_label_logit(problem, offsets, label);
    }
    for (int row = 0; scales_each_row(problem) && row < padded_; ++row) {
      scales_[row] = row < rows ? scale_of_row<Acc>(problem, advance(origin_, strides, row)) : 0;
    }
  }

  XENT_INLINE int64_t position_of(int row) const {
    return origin_.position + row * strides_.position;
  }

  XENT_INLINE V read_rows(const void* array, int row, Acc if_absent) const {
    V values = splat<V>(if_absent);
    if (!Loss::kMayUseRowArrays || array == nullptr) return values;
    for (int lane = 0; lane < std::min(kWidth, rows_ - row); ++lane) {
      values[lane] = read_row(array, position_of(row + lane), if_absent);
    }
    return values;
  }

  XENT_INLINE void write_rows(int row, V bare_loss) const {
    const RowArrays& arrays = problem_.extras.rows;
    const int lanes = std::min(kWidth, rows_ - row);
    for (int lane = 0; arrays.bare_loss != nullptr && lane < lanes; ++lane) {
      write_bare_loss(arrays, position_of(row + lane), bare_loss[lane]);
    }
    if (arrays.argmax == nullptr) return;
    const V logsumexp = formula_.logsumexp(summaries_[row / kWidth]);
    const V entropy = formula_.entropy(summaries_[row / kWidth]);
    const auto argmax = records_[row / kWidth].argmax.index();
    for (int lane = 0; lane < lanes; ++lane) {
      const RowStats<Acc> stats{logsumexp[lane], entropy[lane], argmax[lane]};
      write_stats(arrays, position_of(row + lane),
                  kept_[row + lane] != 0 ? stats : RowStats<Acc>{});
    }
  }

  void scale_rows(int row, const Element<V>& label, Summary<V>& summary) const {
    const RowArrays& arrays = problem_.extras.rows;
    const V signed_mass = read_rows(arrays.signed_masses, row, 0);
    const V scales = summary.fit_to_float16(
        formula_.bound_on_outputs(records_[row / kWidth], summary, label, signed_mass));
    for (int lane = 0; lane < std::min(kWidth, rows_ - row); ++lane) {
      write_row_scale(arrays, position_of(row + lane), kept_[row + lane] != 0 ? scales[lane] : 0);
    }
  }

  double finish_rows() {
    const RowArrays& arrays = problem_.extras.rows;
    for (int row = 0; row < padded_; row += kWidth) {
      const Element<V> label{load(label_logits_ + row), V{}, load(label_weights_ + row),
                             Element<V>::floor_if(problem_.has_labels())};
      const RowRecord& record = records_[row / kWidth];
      const V scale = scales_each_row(problem_) ? load(scales_ + row) : splat<V>(output_.scale);
      const V sample_weight = read_rows(arrays.sample_weight, row, 1);
      const Upstream<V> upstream{scale * sample_weight,
                                 read_rows(arrays.logsumexp_upstream, row, 0),
                                 read_rows(arrays.entropy_upstream, row, 0)};
      // NOLINTNEXTLINE(misc-const-correctness): some instances scale it.
      Summary<V> summary = formula_.summarise(record, label, upstream);
      if constexpr (Loss::kMayUseRowArrays && sizeof(Acc) == 4) {
        if (arrays.row_scales != nullptr) scale_rows(row, label, summary);
      }
      summaries_[row / kWidth] = summary;
      label_outputs_[row / kWidth] = formula_.label_output(summary, label);
      const V loss = formula_.loss(record, summary, label);
      store(values_ + row, load(kept_ + row) == 0 ? V{} : loss * sample_weight);
      if constexpr (RowRecord::kHasStats) write_rows(row, load(kept_ + row) == 0 ? V{} : loss);
    }
    if (problem_.computes_loss() && !problem_.sums_loss()) {
      scatter({problem_.loss, origin_.position, strides_.position, rows_}, values_);
    }
    double sums[kWidth] = {};
    for (int row = 0; row < padded_; row += kWidth) {
      for (int lane = 0; lane < kWidth; ++lane) sums[lane] += values_[row + lane];
    }
    double total = 0;
    for (const double sum : sums) total += sum;
    return total;
  }

  void write_output() {
    for (int first = 0; first < problem_.classes; first += kDepth) {
      const int depth = problem_.classes <= kDepth ? problem_.classes : read_classes(first);
      for (int index = 0; index < depth; ++index) {
        const Run run = run_of(problem_.output, origin_.output, strides_.output, first + index);
        Acc* direct = problem_.accumulate ? nullptr : in_place<Acc>(run, padded_);
        compute_class(first, index, direct != nullptr ? direct : values_);
        if (direct == nullptr) store_or_add(run, values_, problem_.accumulate, spare_);
      }
    }
  }

  XENT_INLINE void compute_class(int first, int index, Acc* values) const {
    for (int row = 0; row < padded_; row += kWidth) {
      const Summary<V>& summary = summaries_[row / kWidth];
      V value = formula_.output(summary, element(first, index, row));
      value = load(label_indices_ + row) == first + index ? label_outputs_[row / kWidth] : value;
      store(values + row, load(kept_ + row) == 0 ? V{} : value);
    }
  }

  const Problem& problem_;
  const Offsets strides_;
  const Formula<Loss, V> formula_;
  const Output<Acc> output_;

  Offsets origin_;
  int rows_ = 0;
  int padded_ = 0;
  const Acc* logits_[kDepth];
  const Acc* targets_[kDepth];
  RowRecord records_[kVectors];
  RowRecord groups_[kVectors];
  Summary<V> summaries_[kVectors];
  V label_outputs_[kVectors];
  alignas(64) Index<Acc> label_indices_[kPanelRows];
  alignas(64) Acc kept_[kPanelRows];
  alignas(64) Acc label_weights_[kPanelRows];
  alignas(64) Acc label_logits_[kPanelRows];
  alignas(64) Acc scales_[kPanelRows];
  alignas(64) Acc values_[kPanelRows];
  alignas(64) Acc spare_[kPanelRows];
  alignas(64) Acc logit_buffers_[kDepth][kPanelRows];
  alignas(64) Acc target_buffers_[Loss::kMayReadTargets ? kDepth : 1][kPanelRows];
};

}  // namespace xent::cpu::XENT_ISA
