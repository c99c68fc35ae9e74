// One call's arrays and options, as plain data that a kernel takes by value.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"
#include "core/layout.h"

namespace xent {

// Class indices are 32-bit, with room for a loop to step past the end.
constexpr int64_t kMaxClasses = int64_t{1} << 30;

// The most partial sums that a call keeps. One block adds them up in a few microseconds.
constexpr int kMaxPartials = 16384;

// Beyond one for each row, since a few long rows are shared out in parts.
constexpr int kSparePartials = 256;

// The values are torch's.
enum class Reduction : uint8_t { kNone, kMean, kSum };

enum class Function : uint8_t {
  kCrossEntropy,
  // softmax.h has the next five. The first three have no target.
  kLogsumexp,
  kSoftmax,
  kLogSoftmax,
  // The logits are the forward result, and the target is its upstream gradient.
  kSoftmaxBackward,
  kLogSoftmaxBackward,
  // pointwise.h has these. Each element is a row of one class.
  kBinary,
  kHinge,
  kCount,
};

enum class Pass : uint8_t {
  kLoss,
  kLossAndGradient,
  // Writes the gradient for a guessed upstream value, if there is an output and a steady guess.
  // The sums are the same whether it does or not.
  kLossAndGuess,
  kGradient,               // after either of the passes that may leave the gradient out
  kGradientUnlessGuessed,  // after kLossAndGuess, into the same output
};

// What the output holds a derivative with respect to. Only probability targets allow the last two.
enum class Derivative : uint8_t { kLogits, kTarget, kWeightPerRow };

// An array with a value for each class of each row.
struct Operand : AnyArray {
  int64_t class_stride = 0;
  int64_t extent = 0;  // elements from the first to just past the last
};

// A number that is either known on the host or held on the problem's device.
struct Number {
  AnyArray array;
  double value = 1;

  XENT_INLINE double at(int64_t offset) const {
    return array.data != nullptr ? read<double>(array, offset) : value;
  }
};

// What one launch leaves for the next, and the forward pass for the backward.
struct State {
  double factor;  // the reduction's: 1 over the mean's denominator
  double guess;   // the upstream value that the output was written for; NaN if none
  double scale;   // upstream × factor, for the launch that follows
  bool writes_output;
};

XENT_INLINE constexpr int64_t room_for_partials(int64_t rows) {
  return rows + kSparePartials < kMaxPartials ? rows + kSparePartials : kMaxPartials;
}

// The room at `Problem::state`: the State, then partial sums of the losses and of the weights.
constexpr int64_t state_doubles(int64_t rows) {
  return static_cast<int64_t>(sizeof(State) / sizeof(double)) + 2 * room_for_partials(rows);
}

// Each has an accumulator for each row, in the order of the unreduced loss. Any may be null.
struct RowArrays {
  const void* sample_weight = nullptr;
  const void* logsumexp_upstream = nullptr;
  const void* entropy_upstream = nullptr;
  void* bare_loss = nullptr;  // before the sample weight, whose gradient it gives
  void* logsumexp = nullptr;  // this and the next two come together
  void* entropy = nullptr;
  int64_t* argmax = nullptr;
};

// What a plain call leaves as it is.
struct Extras {
  double logit_scale = 1;
  // The softmax takes z = rate·v, where v is x, or under a cap tanh(steepness·x / 2).
  double rate = 1;
  double steepness = 0;
  double z_loss = 0;
  bool capped = false;
  bool keeps_stats = false;  // a guess and its backward pass agree on it, to share a kernel
  RowArrays rows;

  // For a slice of the classes (see slice.h).
  int32_t first_class = 0;
  int32_t other_slices = 0;
  const void* other_carries = nullptr;  // every row's of one other slice, then of the next
  void* carries = nullptr;              // may be the same

  // A `softcap` of 0 is none.
  void set_transform(double scale, double softcap) {
    logit_scale = scale;
    capped = softcap > 0;
    rate = capped ? softcap : scale;
    steepness = capped ? 2 * scale / softcap : 0;
  }
};

// What only a pointwise loss has. It has no use for a row's upstream gradient or position, so those
// Offsets place the two arrays. An unreduced loss lies as the output would.
struct Pointwise {
  AnyArray weight;      // at Offsets::upstream
  AnyArray pos_weight;  // at Offsets::position
  double margin = 0;
  double ignored = NAN;  // the target that does not count
};

struct Problem {
  int64_t rows = 0;
  int32_t classes = 0;
  int32_t all_classes = 0;  // more than `classes` in a slice; labels and weights go by these

  Operand logits;
  Operand target;                // of cross-entropy: labels if it is integer, else probabilities
  const void* weight = nullptr;  // contiguous, in the logits' accumulator type
  Number upstream;
  Number normalizer;

  AnyArray loss;
  Operand output;
  State* state = nullptr;

  int64_t ignore_index = -100;
  double smoothing = 0;
  Reduction reduction = Reduction::kMean;
  Pass pass = Pass::kLoss;
  Derivative derivative = Derivative::kLogits;
  bool from_logits = true;
  bool has_normalizer = false;
  bool accumulate = false;
  Function function = Function::kCrossEntropy;

  // Last, since most of their fields are seldom read.
  RowLayout layout;
  Extras extras;
  Pointwise pointwise;

  XENT_INLINE bool is_pointwise() const { return function >= Function::kBinary; }
  XENT_INLINE bool has_dense_target() const {
    return function == Function::kCrossEntropy ? !has_labels()
                                               : function >= Function::kSoftmaxBackward;
  }
  XENT_INLINE bool is_slice() const { return all_classes > classes || extras.carries != nullptr; }
  XENT_INLINE bool has_labels() const { return !is_floating(target.dtype); }
  XENT_INLINE bool has_plain_labels() const {
    return layout.rank == 1 && target.dtype == DType::kInt64;
  }
  XENT_INLINE bool computes_loss() const { return pass <= Pass::kLossAndGuess; }
  XENT_INLINE bool sums_loss() const { return computes_loss() && reduction != Reduction::kNone; }
  XENT_INLINE bool mean_needs_labels() const {
    return reduction == Reduction::kMean && has_labels() && !has_normalizer;
  }

  XENT_INLINE double* partial_losses() const { return reinterpret_cast<double*>(state + 1); }
  XENT_INLINE double* partial_weights() const { return partial_losses() + room_for_partials(rows); }
};

}  // namespace xent
