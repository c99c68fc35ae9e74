// Walks one row at a time, with a vector's lanes along its classes.
#pragma once

#include "core/formula.h"
#include "cpu/convert.h"

namespace xent::cpu::XENT_ISA {

// Exponentials that wait in L1 for the gradient save a quarter of the time on 1000 classes, and
// nothing on 8000.
constexpr int kMostKeptTerms = 4096;

// With `kKeepsTerms` a row's max is found first. Each exponential is then final, and the gradient
// of a plain row is a multiple of it.
template <Profile kProfile, class Acc, bool kKeepsTerms = false>
class AlongClasses {
 public:
  explicit AlongClasses(const Problem& problem)
      : problem_(problem), formula_(problem), output_(Output<Acc>::of(problem)) {}

  double walk(int64_t first, int64_t end) {
    double total = 0;
    for (int64_t index = first; index < end; ++index) {
      const Offsets row = problem_.layout.locate(index);
      const Label<Acc> label = read_label<Acc>(problem_, row);
      Acc loss = 0;
      if (label.kept()) {
        loss = walk_row(row, label);
      } else if (output_.wanted && !problem_.accumulate) {
        write_zeros(row);
      }
      total += loss;
      if (problem_.computes_loss() && !problem_.sums_loss())
        write(problem_.loss, row.position, loss);
    }
    return total;
  }

 private:
  using V = Vector<Acc>;
  using RowRecord = Record<kProfile, V>;
  static constexpr int kWidth = kLanes<Acc>;
  // Vectors between two rebasings: as many as the registers hold.
  static constexpr int kBatch = XENT_VECTOR_BYTES == 64 && !spreads_mass(kProfile) ? 8 : 4;
  // Buffers of this many elements stay in the L1 cache.
  static constexpr int kChunk = 1024;

  struct Chunk {
    const Acc* logits;
    const Acc* targets;
    const Acc* weights;
    int first;
    int padded;

    XENT_INLINE Element<V> at(int index) const {
      Element<V> element = Element<V>::of(load(logits + index));
      if (may_read_targets(kProfile) && targets != nullptr) element.target = load(targets + index);
      if (spreads_mass(kProfile) && weights != nullptr) element.weight = load(weights + index);
      return element;
    }
  };

  XENT_INLINE Run run_of(const Operand& array, int64_t row, int first) const {
    // The loose end is a chunk of its own, so that the rest needs no padding.
    const int left = problem_.classes - first;
    const int length = left < kWidth ? left : std::min(kChunk, left / kWidth * kWidth);
    return {array, row + first * array.class_stride, array.class_stride, length};
  }

  XENT_INLINE Chunk read_chunk(const Offsets& row, int first, int& length) {
    const Run logits = run_of(problem_.logits, row.logits, first);
    length = logits.length;
    Chunk chunk{nullptr, nullptr, nullptr, first, round_up(length, kWidth)};
    chunk.logits = view<Acc>(logits, chunk.padded, -INFINITY, logits_);
    if (reads_targets<kProfile>(problem_)) {
      chunk.targets =
          view<Acc>(run_of(problem_.target, row.target, first), chunk.padded, 0, targets_);
    }
    if (reads_weights<kProfile>(problem_)) {
      const AnyArray weights{const_cast<void*>(problem_.weight), kDTypeOf<Acc>};
      chunk.weights = view<Acc>({weights, first, 1, length}, chunk.padded, 0, weights_);
    } else if (spreads_mass(kProfile) && length < chunk.padded) {
      // Padding has no weight.
      for (int i = 0; i < kWidth; ++i) weights_[i] = i < length ? 1 : 0;
      chunk.weights = weights_;
    }
    return chunk;
  }

  Acc walk_row(const Offsets& row, const Label<Acc>& label) {
    const Element<V> at_label{splat<V>(read_label_logit(problem_, row, label)), V{},
                              splat<V>(label.weight)};
    const RowRecord record = sum_classes(row, label.index);
    const Acc scale = scales_each_row(problem_) ? scale_of_row<Acc>(problem_, row) : output_.scale;
    const Summary<V> summary = formula_.summarise(record, at_label, splat<V>(scale));
    if (output_.wanted) {
      write_output(row, summary, label.index, formula_.label_output(summary, at_label)[0]);
    }
    return problem_.computes_loss() ? formula_.loss(record, summary, at_label)[0] : 0;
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
      Vector<Index<Acc>> classes;
      for (int lane = 0; lane < kWidth; ++lane) classes[lane] = lane;
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        terms[i] = classes == label - index - i * kWidth ? V{} : terms[i];
      }
    };
    if constexpr (kKeepsTerms) {
      formula_.add(record, batch, take_terms);
    } else {
      formula_.absorb(record, batch, take_terms);
    }
  }

  V max_of_classes(const Offsets& row) {
    V even = lowest<V>();  // two, so that no comparison waits for the last
    V odd = even;
    for (int first = 0, length = 0; first < problem_.classes; first += length) {
      const Chunk chunk = read_chunk(row, first, length);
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
    if constexpr (kKeepsTerms) record.max = max_of_classes(row);
    const RowRecord start = record;
    for (int first = 0, length = 0; first < problem_.classes; first += length) {
      const Chunk chunk = read_chunk(row, first, length);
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
        part.merge(record);
      }
      record = part;
    }
    if constexpr (kKeepsTerms) {
      Lanes<Acc>{}.sum(record.rest);
    } else {
      record.merge_across(Lanes<Acc>{});
    }
    return record;
  }

  void write_output(const Offsets& row, const Summary<V>& shared, int label, Acc label_output) {
    // Local copies, which the stores cannot alias, stay in registers.
    const Summary<V> summary = shared;
    const Formula<kProfile, V> formula = formula_;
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
        const Chunk chunk = read_chunk(row, first, length);
        for (int index = 0; index < padded; index += kWidth) {
          store(values + index, formula.output(summary, chunk.at(index)));
        }
      }
      if (label >= first && label < first + length) values[label - first] = label_output;
      if (direct == nullptr) deliver(run, values, problem_.accumulate, logits_);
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
  const Formula<kProfile, V> formula_;
  const Output<Acc> output_;
  alignas(64) Acc logits_[kChunk];
  alignas(64) Acc targets_[kChunk];
  alignas(64) Acc weights_[kChunk];
  alignas(64) Acc outputs_[kChunk];
  alignas(64) Acc terms_[kKeepsTerms ? kMostKeptTerms : 1];
};

}  // namespace xent::cpu::XENT_ISA
