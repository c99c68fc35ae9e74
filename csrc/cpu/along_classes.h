// Walks one row at a time, with a vector's lanes along its classes.
#pragma once

#include "core/element.h"
#include "core/loss.h"
#include "core/row_arrays.h"
#include "core/slice.h"
#include "cpu/convert.h"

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
      : problem_(problem), formula_(problem), output_(Output<Acc>::of(problem)) {}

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
        write_zeros(row);
      }
      if (!problem_.computes_loss()) continue;
      if constexpr (Loss::kMayUseRowArrays) {
        write_bare_loss(arrays(), row.position, loss);
        if (arrays().argmax != nullptr) write_stats(arrays(), row.position, stats);
        if (label.kept()) loss *= read_row(arrays().sample_weight, row.position, Acc{1});
      }
      total += loss;
      if (!problem_.sums_loss()) write(problem_.loss, row.position, loss);
    }
    return total;
  }

 private:
  using V = Vector<Acc>;
  using RowRecord = typename Formula<Loss, V>::RowRecord;
  static constexpr int kWidth = kLanes<Acc>;
  // The vectors that are added between two updates of the max: as many as the registers hold.
  static constexpr int kBatch = XENT_VECTOR_BYTES == 64 && !Loss::kSpreadsMass ? 8 : 4;
  // Buffers of this many elements stay in the L1 cache.
  static constexpr int kChunk = 1024;

  struct Chunk {
    const Acc* logits;
    const Acc* targets;
    const Acc* weights;
    int first;
    int length;
    int padded;

    XENT_INLINE Element<V> at(int index) const {
      Element<V> element = Element<V>::of(load(logits + index));
      if (Loss::kMayReadTargets && targets != nullptr) element.target = load(targets + index);
      if (Loss::kSpreadsMass && weights != nullptr) element.weight = load(weights + index);
      if (Loss::kMayCap && length < padded) {
        element.floor = Element<V>::floor_if(count_from<Acc>(index) < length);
      }
      return element;
    }
  };

  XENT_INLINE const RowArrays& arrays() const { return problem_.extras.rows; }

  XENT_INLINE bool sums_rows() const {
    return !Loss::kIsGeneral || !problem_.is_slice() || problem_.computes_loss();
  }

  XENT_INLINE Run run_of(const Operand& array, int64_t row, int first) const {
    // The last, partial vector is a chunk of its own, so that the other chunks need no padding.
    const int left = problem_.classes - first;
    const int length = left < kWidth ? left : std::min(kChunk, left / kWidth * kWidth);
    return {array, row + first * array.class_stride, array.class_stride, length};
  }

  // Converts the chunk that starts at class `first`. A row that fits the buffers is converted only
  // once, and `again` says that it is already there.
  XENT_INLINE Chunk read_chunk(const Offsets& row, int first, int& length, bool again) {
    const Run logits = run_of(problem_.logits, row.logits, first);
    length = logits.length;
    Chunk chunk{nullptr, nullptr, nullptr, first, length, round_up(length, kWidth)};
    const auto values_of = [&](const Run& run, Acc filler, Acc* buffer) XENT_INLINE_LAMBDA {
      const bool fits = problem_.classes <= kMostKeptTerms;
      buffer += fits ? first : 0;
      const bool is_there = again && fits && in_place<Acc>(run, chunk.padded) == nullptr;
      return is_there ? buffer : view<Acc>(run, chunk.padded, filler, buffer);
    };
    chunk.logits = values_of(logits, -INFINITY, logits_);
    if (reads_targets<Loss>(problem_)) {
      chunk.targets = values_of(run_of(problem_.target, row.target, first), 0, targets_);
    }
    if (reads_weights<Loss>(problem_)) {
      const AnyArray weights{const_cast<void*>(problem_.weight), kDTypeOf<Acc>};
      chunk.weights = view<Acc>({weights, problem_.extras.first_class + first, 1, length},
                                chunk.padded, 0, weights_);
    } else if (Loss::kSpreadsMass && length < chunk.padded) {
      // Padding has no weight.
      for (int i = 0; i < kWidth; ++i) weights_[i] = i < length ? 1 : 0;
      chunk.weights = weights_;
    }
    return chunk;
  }

  XENT_INLINE Upstream<V> upstream_of(const Offsets& row) const {
    const Acc scale = scales_each_row(problem_) ? scale_of_row<Acc>(problem_, row) : output_.scale;
    if constexpr (!Loss::kMayUseRowArrays) return {splat<V>(scale), V{}, V{}};
    return {splat<V>(scale * read_row(arrays().sample_weight, row.position, Acc{1})),
            splat<V>(read_row(arrays().logsumexp_upstream, row.position, Acc{0})),
            splat<V>(read_row(arrays().entropy_upstream, row.position, Acc{0}))};
  }

  // Returns the loss before the sample weight.
  Acc walk_row(const Offsets& row, const Label<Acc>& label, RowStats<Acc>& stats) {
    const bool is_slice = Loss::kIsGeneral && problem_.is_slice();
    const V label_logit = splat<V>(read_label_logit(problem_, row, label));
    SliceRecord<RowRecord, V> whole{
        sums_rows() ? sum_classes(row, label.index) : RowRecord::empty(), label_logit};
    if (is_slice) whole.join(problem_, row.position, formula_.rate());

    const Element<V> at_label{whole.label_logit, V{}, splat<V>(label.weight),
                              Element<V>::floor_if(problem_.has_labels())};
    const Summary<V> summary = formula_.summarise(whole.record, at_label, upstream_of(row));
    if (output_.wanted) {
      write_output(row, summary, label.index, formula_.label_output(summary, at_label)[0]);
    }
    if constexpr (RowRecord::kHasStats) {
      if (arrays().argmax != nullptr) {
        stats = {formula_.logsumexp(summary)[0], formula_.entropy(summary)[0],
                 whole.record.argmax.index()[0]};
      }
    }
    return problem_.computes_loss() ? formula_.loss(whole.record, summary, at_label)[0] : 0;
  }

  template <int kCount>
  XENT_INLINE void absorb(RowRecord& record, const Chunk& chunk, int index, int label) {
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
      formula_.add(record, batch, take_terms, class_of);
    } else {
      formula_.absorb(record, batch, take_terms, class_of);
    }
  }

  V max_of_classes(const Offsets& row) {
    V even = lowest<V>();  // two chains, to hide the latency of a max
    V odd = even;
    for (int first = 0, length = 0; first < problem_.classes; first += length) {
      const Chunk chunk = read_chunk(row, first, length, false);
      XENT_UNROLL
      for (int index = 0; index < chunk.padded; index += kWidth) {
        even = Math<V>::max(chunk.at(index).logit, even);
        std::swap(even, odd);
      }
    }
    return Lanes<Acc>{}.max(Math<V>::max(even, odd));
  }

  RowRecord sum_classes(const Offsets& row, int label) {
    RowRecord record = RowRecord::empty();
    if constexpr (kKeepsTerms) formula_.make_room_for(record, max_of_classes(row));
    const RowRecord start = record;
    for (int first = 0, length = 0; first < problem_.classes; first += length) {
      const Chunk chunk = read_chunk(row, first, length, kKeepsTerms);
      // Summing each chunk by itself keeps long rows from drifting.
      RowRecord part = start;
      int index = 0;
      for (; index + kBatch * kWidth <= chunk.padded; index += kBatch * kWidth) {
        absorb<kBatch>(part, chunk, index, label);
      }
      for (; index + 2 * kWidth <= chunk.padded; index += 2 * kWidth) {
        absorb<2>(part, chunk, index, label);
      }
      if (index < chunk.padded) absorb<1>(part, chunk, index, label);
      if constexpr (kKeepsTerms) {
        part.add_sums(record);
      } else if (first > 0) {
        part.merge(record, formula_.rate());
      }
      record = part;
    }
    if constexpr (kKeepsTerms) {
      record.add_sums_across(Lanes<Acc>{});
    } else {
      record.merge_across(Lanes<Acc>{}, formula_.rate());
    }
    return record;
  }

  void write_output(const Offsets& row, const Summary<V>& shared, int label, Acc label_output) {
    // Local copies stay in registers, since the stores cannot alias them.
    const Summary<V> summary = shared;
    const Formula<Loss, V> formula = formula_;
    const V at_max = formula.output(summary, Element<V>::of(summary.max));
    for (int first = 0, length = 0; first < problem_.classes; first += length) {
      const Run run = run_of(problem_.output, row.output, first);
      length = run.length;
      const int padded = round_up(length, kWidth);
      Acc* direct = problem_.accumulate ? nullptr : in_place<Acc>(run, padded);
      Acc* values = direct != nullptr ? direct : outputs_;
      if constexpr (kKeepsTerms) {
        for (int index = 0; index < padded; index += kWidth) {
          store(values + index, load(terms_ + first + index) * at_max);
        }
      } else {
        const Chunk chunk = read_chunk(row, first, length, sums_rows());
        for (int index = 0; index < padded; index += kWidth) {
          store(values + index, formula.output(summary, chunk.at(index)));
        }
      }
      if (label >= first && label < first + length) values[label - first] = label_output;
      if (direct == nullptr) store_or_add(run, values, problem_.accumulate, logits_);
    }
  }

  void write_zeros(const Offsets& row) {
    memset(outputs_, 0, sizeof(Acc) * std::min(kChunk, problem_.classes));
    for (int first = 0; first < problem_.classes;) {
      const Run run = run_of(problem_.output, row.output, first);
      scatter(run, outputs_);
      first += run.length;
    }
  }

  const Problem& problem_;
  const Formula<Loss, V> formula_;
  const Output<Acc> output_;
  alignas(64) Acc logits_[kMostKeptTerms];
  alignas(64) Acc targets_[kMostKeptTerms];
  alignas(64) Acc weights_[kChunk];
  alignas(64) Acc outputs_[kChunk];
  alignas(64) Acc terms_[kKeepsTerms ? kMostKeptTerms : 1];
};

}  // namespace xent::cpu::XENT_ISA
