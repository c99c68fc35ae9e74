// Reads and writes a row in chunks that stay in the L1 cache, as vectors of the accumulator type.
#pragma once

#include "core/element.h"
#include "core/loss.h"
#include "cpu/convert.h"

namespace xent::cpu::XENT_ISA {

// A row up to this long is converted only once.
constexpr int kMostBufferedClasses = 4096;

template <class Loss, class Acc>
class RowChunks {
  using V = Vector<Acc>;
  static constexpr int kWidth = kLanes<Acc>;
  static constexpr int kChunk = 1024;

 public:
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

  explicit RowChunks(const Problem& problem) : problem_(problem) {}

  // Converts the chunk that starts at class `first`. A row that fits the buffers is converted only
  // once, and `again` says that it is already there.
  XENT_INLINE Chunk read(const Offsets& row, int first, int& length, bool again) {
    const Run logits = run_of(problem_.logits, row.logits, first);
    length = logits.length;
    Chunk chunk{nullptr, nullptr, nullptr, first, length, round_up(length, kWidth)};
    const auto values_of = [&](const Run& run, Acc filler, Acc* buffer) XENT_INLINE_LAMBDA {
      const bool fits = problem_.classes <= kMostBufferedClasses;
      buffer += fits ? first : 0;
      const bool is_there = again && fits && in_place<Acc>(run, chunk.padded) == nullptr;
      return is_there ? buffer : view<Acc>(run, chunk.padded, filler, buffer);
    };
    chunk.logits = values_of(logits, -INFINITY, logits_);
    if (reads_targets<Loss>(problem_)) {
      const Acc filler = Loss::kComparesRows ? -INFINITY : 0;
      chunk.targets = values_of(run_of(problem_.target, row.target, first), filler, targets_);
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

  XENT_INLINE int length_at(int first) const {
    // The last, partial vector is a chunk of its own, so that the other chunks need no padding.
    const int left = problem_.classes - first;
    return left < kWidth ? left : std::min(kChunk, left / kWidth * kWidth);
  }

  // Returns where to put the outputs of the chunk at class `first`. Pass that to `finish_output`.
  XENT_INLINE Acc* room_for_output(const Offsets& row, int first) {
    const Run run = run_of(problem_.output, row.output, first);
    Acc* direct = problem_.accumulate ? nullptr : in_place<Acc>(run, round_up(run.length, kWidth));
    return direct != nullptr ? direct : outputs_;
  }

  XENT_INLINE Acc* spare_room() { return outputs_; }

  XENT_INLINE void finish_output(const Offsets& row, int first, Acc* values) {
    if (values != outputs_) return;
    store_or_add(run_of(problem_.output, row.output, first), values, problem_.accumulate, logits_);
  }

  void write_zeros(const Offsets& row) {
    memset(outputs_, 0, sizeof(Acc) * std::min(kChunk, problem_.classes));
    for (int first = 0; first < problem_.classes;) {
      const Run run = run_of(problem_.output, row.output, first);
      scatter(run, outputs_);
      first += run.length;
    }
  }

 private:
  XENT_INLINE Run run_of(const Operand& array, int64_t row, int first) const {
    return {array, row + first * array.class_stride, array.class_stride, length_at(first)};
  }

  const Problem& problem_;
  alignas(64) Acc logits_[kMostBufferedClasses];
  alignas(64) Acc targets_[kMostBufferedClasses];
  alignas(64) Acc weights_[kChunk];
  alignas(64) Acc outputs_[kChunk];
};

}  // namespace xent::cpu::XENT_ISA
