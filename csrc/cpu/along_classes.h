// Walks one row at a time, with a vector's lanes along its classes.
#pragma once

#include "core/element.h"
#include "core/loss.h"
#include "core/row_arrays.h"
#include "core/slice.h"
#include "cpu/row_chunks.h"

namespace xent::cpu::XENT_ISA {

// Rows up to this long keep their exponentials in L1 for the gradient. That saves a quarter of the
// time on 1000 classes, and nothing on 8000.
constexpr int kMostKeptTerms = 4096;

// With `kKeepsTerms`, the walk finds a row's max first. Each exponential is then final, and the
// output is a multiple of it.
template <class Loss, class Acc, bool kKeepsTerms = false>
class AlongClasses {
 public:
  explicit AlongClasses(const Problem& problem)
      : problem_(problem), formula_(problem), output_(Output<Acc>::of(problem)), chunks_(problem) {}

  double walk(int64_t first, int64_t end) {
    double total = 0;
    for (int64_t index = first; index < end; ++index) {
      const Offsets row = problem_.layout.locate(index);
      const Label<Acc> label = read_label<Acc>(problem_, row).within_slice(problem_);
      Acc loss = 0;
      RowStats<Acc> stats;
      if (label.kept()) {
        loss = walk_row(row, label, stats);
      } else if (output_.wanted && !problem_.accumulate) {
        chunks_.write_zeros(row);
        if constexpr (kMayScaleRows) write_row_scale(arrays(), row.position, 0);
      }
      if (!problem_.computes_loss()) continue;
      if constexpr (Loss::kMayUseRowArrays) {
        write_bare_loss(arrays(), row.position, loss);
        if (arrays().argmax != nullptr) write_stats(arrays(), row.position, stats);
        if (label.kept()) loss *= read_sample_weight<Acc>(problem_.extras, row.position);
      }
      total += loss;
      if (!problem_.sums_loss()) write(problem_.loss, row.position, loss);
    }
    return total;
  }

 private:
  using V = Vector<Acc>;
  using RowFormula = Formula<Loss, V>;
  using RowRecord = typename RowFormula::RowRecord;
  using Chunk = typename RowChunks<Loss, Acc>::Chunk;
  static constexpr int kWidth = kLanes<Acc>;
  static constexpr bool kMayScaleRows = Loss::kMayUseRowArrays && sizeof(Acc) == 4;
  // The vectors that are added between two updates of the max: as many as the registers hold.
  static constexpr int kBatch = XENT_VECTOR_BYTES == 64 && !Loss::kSpreadsMass ? 8 : 4;

  XENT_INLINE const RowArrays& arrays() const { return problem_.extras.rows; }

  XENT_INLINE bool sums_rows() const {
    return !Loss::kMayTakeSlices || !problem_.is_slice() || problem_.computes_loss();
  }

  XENT_INLINE Upstream<V> upstream_of(const Offsets& row) const {
    const Acc scale = scales_each_row(problem_) ? scale_of_row<Acc>(problem_, row) : output_.scale;
    if constexpr (!Loss::kMayUseRowArrays) return {splat<V>(scale), V{}, V{}};
    const Acc weighted = scale * read_sample_weight<Acc>(problem_.extras, row.position);
    return splat_each<V>(read_upstream(arrays(), row.position, weighted));
  }

  XENT_INLINE RowFormula formula_of(const Offsets& row) const {
    if constexpr (Loss::kMayTakeSlices) {
      if (arrays().temperature != nullptr) {
        return formula_.tempered(splat<V>(read_temperature<Acc>(arrays(), row.position)));
      }
    }
    return formula_;
  }

  // Returns the loss before the sample weight.
  Acc walk_row(const Offsets& row, const Label<Acc>& label, RowStats<Acc>& stats) {
    const bool is_slice = Loss::kMayTakeSlices && problem_.is_slice();
    const RowFormula formula = formula_of(row);
    const V label_logit = splat<V>(read_label_logit(problem_, row, label));
    SliceRecord<RowRecord, V> whole{
        sums_rows() ? sum_classes(formula, row, label.index) : RowRecord::empty(), label_logit};
    if (is_slice) whole.join(problem_, row.position, formula.rate());

    const Element<V> at_label{whole.label_logit, V{}, splat<V>(label.weight),
                              Element<V>::floor_if(problem_.has_labels())};
    // NOLINTNEXTLINE(misc-const-correctness): some instances scale it.
    Summary<V> summary = formula.summarise(whole.record, at_label, upstream_of(row));
    if constexpr (kMayScaleRows) {
      if (arrays().row_scales != nullptr) {
        const V signed_mass = splat<V>(read_row(arrays().signed_masses, row.position, 0.0F));
        const V bound = formula.bound_on_outputs(whole.record, summary, at_label, signed_mass);
        write_row_scale(arrays(), row.position, summary.fit_to_float16(bound)[0]);
      }
    }
    if (output_.wanted) {
      write_output(formula, row, summary, label.index, formula.label_output(summary, at_label)[0]);
    }
    if constexpr (RowRecord::kHasStats) {
      if (arrays().argmax != nullptr) {
        stats = {formula.logsumexp(summary)[0], formula.entropy(summary)[0],
                 whole.record.argmax.index()[0]};
      }
    }
    return problem_.computes_loss() ? formula.loss(whole.record, summary, at_label)[0] : 0;
  }

  template <int kCount>
  XENT_INLINE void absorb(const RowFormula& formula, RowRecord& record, const Chunk& chunk,
                          int index, int label) {
    Element<V> batch[kCount];
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) batch[i] = chunk.at(index + i * kWidth);
    index += chunk.first;
    const auto take_terms = [&](V(&terms)[kCount]) XENT_INLINE_LAMBDA {
      XENT_UNROLL
      for (int i = 0; kKeepsTerms && i < kCount; ++i) store(terms_ + index + i * kWidth, terms[i]);
      if (__builtin_expect(label < index || label >= index + kCount * kWidth, true)) return;
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        terms[i] = count_from<Acc>(0) == label - index - i * kWidth ? V{} : terms[i];
      }
    };
    const auto class_of = [&](int i) XENT_INLINE_LAMBDA {
      return count_from<Acc>(problem_.extras.first_class + index + i * kWidth);
    };
    if constexpr (kKeepsTerms) {
      formula.add(record, batch, take_terms, class_of);
    } else {
      formula.absorb(record, batch, take_terms, class_of);
    }
  }

  V max_of_classes(const Offsets& row) {
    V even = lowest<V>();  // two chains, to hide the latency of a max
    V odd = even;
    for (int first = 0, length = 0; first < problem_.classes; first += length) {
      const Chunk chunk = chunks_.read(row, first, length, false);
      XENT_UNROLL
      for (int index = 0; index < chunk.padded; index += kWidth) {
        even = Math<V>::max(chunk.at(index).logit, even);
        std::swap(even, odd);
      }
    }
    return Lanes<Acc>{}.max(Math<V>::max(even, odd));
  }

  RowRecord sum_classes(const RowFormula& formula, const Offsets& row, int label) {
    RowRecord record = RowRecord::empty();
    if constexpr (kKeepsTerms) formula.make_room_for(record, max_of_classes(row));
    const RowRecord start = record;
    for (int first = 0, length = 0; first < problem_.classes; first += length) {
      const Chunk chunk = chunks_.read(row, first, length, kKeepsTerms);
      // Summing each chunk by itself keeps long rows from drifting.
      RowRecord part = start;
      int index = 0;
      for (; index + kBatch * kWidth <= chunk.padded; index += kBatch * kWidth) {
        absorb<kBatch>(formula, part, chunk, index, label);
      }
      for (; index + 2 * kWidth <= chunk.padded; index += 2 * kWidth) {
        absorb<2>(formula, part, chunk, index, label);
      }
      if (index < chunk.padded) absorb<1>(formula, part, chunk, index, label);
      if constexpr (kKeepsTerms) {
        part.add_sums(record);
      } else if (first > 0) {
        part.merge(record, formula.rate());
      }
      record = part;
    }
    if constexpr (kKeepsTerms) {
      record.add_sums_across(Lanes<Acc>{});
    } else {
      record.merge_across(Lanes<Acc>{}, formula.rate());
    }
    return record;
  }

  void write_output(const RowFormula& of_row, const Offsets& row, const Summary<V>& shared,
                    int label, Acc label_output) {
    // Local copies stay in registers, since the stores cannot alias them.
    const Summary<V> summary = shared;
    const RowFormula formula = of_row;
    const V at_max = formula.output(summary, Element<V>::of(summary.max));
    for (int first = 0, length = 0; first < problem_.classes; first += length) {
      length = chunks_.length_at(first);
      const int padded = round_up(length, kWidth);
      Acc* values = chunks_.room_for_output(row, first);
      if constexpr (kKeepsTerms) {
        for (int index = 0; index < padded; index += kWidth) {
          store(values + index, load(terms_ + first + index) * at_max);
        }
      } else {
        const Chunk chunk = chunks_.read(row, first, length, sums_rows());
        for (int index = 0; index < padded; index += kWidth) {
          store(values + index, formula.output(summary, chunk.at(index)));
        }
      }
      if (label >= first && label < first + length) values[label - first] = label_output;
      chunks_.finish_output(row, first, values);
    }
    if constexpr (Loss::kMayTakeSlices) {
      const auto write_entry = [&](int32_t index, Acc value) XENT_INLINE_LAMBDA {
        write(problem_.output, row.output + index * problem_.output.class_stride, value);
      };
      for_each_id_entry<Acc>(problem_.extras, row.position, 0, problem_.classes, 0, 1, write_entry);
    }
  }

  const Problem& problem_;
  const RowFormula formula_;
  const Output<Acc> output_;
  RowChunks<Loss, Acc> chunks_;
  alignas(64) Acc terms_[kKeepsTerms ? kMostKeptTerms : 1];
};

}  // namespace xent::cpu::XENT_ISA
