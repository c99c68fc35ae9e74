// Walks a student's row beside its teacher's, with a vector's lanes along the classes. The passes
// after the first find both rows in the cache.
#pragma once

#include "core/row_arrays.h"
#include "cpu/row_chunks.h"

namespace xent::cpu::XENT_ISA {

template <class Loss, class Acc>
class AlongPairs {
 public:
  explicit AlongPairs(const Problem& problem)
      : problem_(problem), formula_(problem), output_(Output<Acc>::of(problem)), chunks_(problem) {}

  double walk(int64_t first, int64_t end) {
    double total = 0;
    for (int64_t index = first; index < end; ++index) {
      const Offsets row = problem_.layout.locate(index);
      Acc loss = 0;
      RowStats<Acc> stats;
      if (is_unmasked(problem_, row.position)) {
        loss = walk_row(row, stats);
      } else if (output_.wanted) {
        chunks_.write_zeros(row);
      }
      if (!problem_.computes_loss()) continue;
      if (arrays().argmax != nullptr) write_stats(arrays(), row.position, stats);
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
  // The vectors that are added between two updates of the maxes.
  static constexpr int kBatch = 4;

  XENT_INLINE const RowArrays& arrays() const { return problem_.extras.rows; }

  Acc walk_row(const Offsets& row, RowStats<Acc>& stats) {
    const RowRecord record = sum_classes(row);
    const Acc scale = scales_each_row(problem_) ? scale_of_row<Acc>(problem_, row) : output_.scale;
    const Upstream<Acc> upstream = read_upstream(arrays(), row.position, scale);
    // Local copies stay in registers, since the stores cannot alias them.
    const RowFormula formula = formula_;
    auto summary = formula.summarise(record, splat_each<V>(upstream));
    if (arrays().argmax != nullptr) {
      stats = {formula.logsumexp(summary)[0], formula.entropy(summary)[0],
               record.student.argmax.index()[0]};
    }
    return formula.with_form(
        [&](auto form) XENT_INLINE_LAMBDA { return finish_row(form, row, formula, summary); });
  }

  // Writes any gradient, and returns the loss.
  template <Form kForm>
  XENT_INLINE Acc finish_row(OfForm<kForm> form, const Offsets& row, const RowFormula& formula,
                             typename RowFormula::RowSummary& summary) {
    const Lanes<Acc> lanes;
    if (formula.needs_baseline() && output_.wanted) {
      summary.baseline = sum<V>(row, false, [&](const auto& batch, Acc*) XENT_INLINE_LAMBDA {
        return formula.baseline_terms(form, summary, batch);
      });
      lanes.sum(summary.baseline);
    }
    const bool cancels = output_.wanted && formula.cancels(summary)[0] != 0;
    V loss = sum<V>(row, output_.wanted && !cancels,
                    [&](const auto& batch, Acc* output) XENT_INLINE_LAMBDA {
                      V values[1];
                      const V terms = formula.outputs(form, summary, batch, values);
                      store(output, values[0]);
                      return terms;
                    });
    lanes.sum(loss);
    if (cancels) store_carefully(row, summary);
    return loss[0];
  }

  void store_carefully(const Offsets& row, const typename RowFormula::RowSummary summary) {
    auto baseline = sum<SplitSum<V>>(row, false, [&](const auto& batch, Acc*) XENT_INLINE_LAMBDA {
      return formula_.careful_baseline_terms(summary, batch);
    });
    Lanes<Acc>{}.sum(baseline.others, baseline.top);
    sum<V>(row, true, [&](const auto& batch, Acc* output) XENT_INLINE_LAMBDA {
      V values[1];
      formula_.careful_outputs(summary, baseline, batch, values);
      store(output, values[0]);
      return V{};
    });
  }

  template <int kCount>
  XENT_INLINE void absorb(RowRecord& record, const Chunk& chunk, int index) const {
    Element<V> batch[kCount];
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) batch[i] = chunk.at(index + i * kWidth);
    formula_.absorb(record, batch, [&](int i) XENT_INLINE_LAMBDA {
      return count_from<Acc>(chunk.first + index + i * kWidth);
    });
  }

  RowRecord sum_classes(const Offsets& row) {
    RowRecord record = RowRecord::empty();
    for (int first = 0, length = 0; first < problem_.classes; first += length) {
      const Chunk chunk = chunks_.read(row, first, length, false);
      // Summing each chunk by itself keeps long rows from drifting.
      RowRecord part = RowRecord::empty();
      int index = 0;
      for (; index + kBatch * kWidth <= chunk.padded; index += kBatch * kWidth) {
        absorb<kBatch>(part, chunk, index);
      }
      for (; index < chunk.padded; index += kWidth) absorb<1>(part, chunk, index);
      record.merge(part, formula_.rate());
    }
    record.merge_across(Lanes<Acc>{}, formula_.rate());
    return record;
  }

  // Adds up `terms_of(batch, output)` in each lane. With `writes`, the outputs go to the gradient.
  template <class Sum, class Terms>
  XENT_INLINE Sum sum(const Offsets& row, bool writes, const Terms& terms_of) {
    Sum total{};
    for (int first = 0, length = 0; first < problem_.classes; first += length) {
      const Chunk chunk = chunks_.read(row, first, length, true);
      Acc* values = writes ? chunks_.room_for_output(row, first) : chunks_.spare_room();
      Sum part{};
      for (int index = 0; index < chunk.padded; index += kWidth) {
        const Element<V> batch[] = {chunk.at(index)};
        part += terms_of(batch, values + index);
      }
      total += part;
      if (writes) chunks_.finish_output(row, first, values);
    }
    return total;
  }

  const Problem& problem_;
  const RowFormula formula_;
  const Output<Acc> output_;
  RowChunks<Loss, Acc> chunks_;
};

}  // namespace xent::cpu::XENT_ISA
