// Walks the elements of a pointwise loss, a run of the innermost axis at a time.
#pragma once

#include "core/pointwise.h"
#include "cpu/convert.h"

namespace xent::cpu::XENT_ISA {

template <class Loss, class Acc>
class AlongPoints {
 public:
  explicit AlongPoints(const Problem& problem)
      : problem_(problem),
        output_(Output<Acc>::of(problem)),
        formula_(problem.pointwise, output_.scale) {}

  double walk(int64_t first, int64_t end) {
    const Axis& line = problem_.layout.axes[0];
    const Axis& across = problem_.layout.axes[1];
    double total = 0;
    while (first < end) {
      const Offsets origin = problem_.layout.locate(first);
      const int64_t lines = std::min(
          {kChunk, (end - first) / line.size, across.size - first / line.size % across.size});
      // Short lines would leave vectors empty, so then the runs go across them.
      if (line.size < kShortLine && lines > line.size && first % line.size == 0) {
        for (int64_t index = 0; index < line.size; ++index) {
          total += walk_run(advance(origin, line.strides, index), across.strides, lines);
        }
        first += lines * line.size;
      } else {
        const int64_t length = std::min({kChunk, end - first, line.size - first % line.size});
        total += walk_run(origin, line.strides, length);
        first += length;
      }
    }
    return total;
  }

 private:
  static_assert(Loss::kOperands <= 3 && Loss::kSlopes == 1, "a user's loss runs in torch here");
  using V = Vector<Acc>;
  static constexpr int kWidth = kLanes<Acc>;
  static constexpr int64_t kChunk = 512;  // all the buffers stay in the L1 cache
  static constexpr int64_t kShortLine = 16;

  double walk_run(const Offsets& origin, const Offsets& strides, int64_t count) {
    const auto length = static_cast<int>(count);
    const int padded = round_up(length, kWidth);
    const auto run_of = [&](const AnyArray& array, int64_t Offsets::* field) XENT_INLINE_LAMBDA {
      return Run{array, origin.*field, strides.*field, length};
    };
    const auto values_of = [&](const Run& run, Acc* buffer) XENT_INLINE_LAMBDA {
      return run.array.data != nullptr ? view<Acc>(run, padded, 0, buffer) : nullptr;
    };
    const Pointwise& options = problem_.pointwise;
    const Acc* logits = view<Acc>(run_of(problem_.logits, &Offsets::logits), padded, 0, logits_);
    const Acc* targets = view<Acc>(run_of(problem_.target, &Offsets::target), padded, 0, targets_);
    const Acc* weights = values_of(run_of(options.weight, &Offsets::upstream), weights_);
    const Acc* thirds = values_of(run_of(options.third, &Offsets::position), thirds_);

    const bool writes_loss = problem_.computes_loss() && !problem_.sums_loss();
    const bool writes = writes_loss || output_.wanted;
    const Run output = run_of(writes_loss ? problem_.loss : problem_.output, &Offsets::output);
    Acc* direct = writes ? in_place<Acc>(output, padded) : nullptr;
    Acc* values = direct != nullptr ? direct : outputs_;

    const PointwiseFormula<Loss, V> formula = formula_;  // a copy stays in registers
    V sums{};
    for (int index = 0; index < padded; index += kWidth) {
      const auto or_one = [&](const Acc* array) XENT_INLINE_LAMBDA {
        return array != nullptr ? load(array + index) : splat<V>(1);
      };
      const V operands[] = {load(logits + index), load(targets + index), or_one(thirds)};
      const PointResult<V> result = formula(operands, or_one(weights));
      sums += count_from<Acc>(index) < length ? result.loss : V{};
      store(values + index, writes_loss ? result.loss : result.slopes[0]);
    }
    if (writes && direct == nullptr) scatter(output, values);
    Lanes<Acc>{}.sum(sums);
    return sums[0];
  }

  const Problem& problem_;
  const Output<Acc> output_;
  const PointwiseFormula<Loss, V> formula_;
  alignas(64) Acc logits_[kChunk];
  alignas(64) Acc targets_[kChunk];
  alignas(64) Acc weights_[kChunk];
  alignas(64) Acc thirds_[kChunk];
  alignas(64) Acc outputs_[kChunk];
};

}  // namespace xent::cpu::XENT_ISA
