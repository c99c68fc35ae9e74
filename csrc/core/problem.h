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

// Room for partial sums beyond one for each row, since several blocks may share a long row.
constexpr int kSparePartials = 256;

// The values are those of torch's own enum.
enum class Reduction : uint8_t { kNone, kMean, kSum };

// Exported programs store these values, so they must never change.
enum class Function : uint8_t {
  kCrossEntropy = 0,
  // The softmax family (losses/softmax.h). These three have no target.
  kLogsumexp = 1,
  kSoftmax = 2,
  kLogSoftmax = 3,
  // For these two, the logits are the forward result and the target is its upstream gradient.
  kSoftmaxBackward = 4,
  kLogSoftmaxBackward = 5,
  // The pointwise losses, for which each element is a row of one class.
  kBinary = 6,
  kHinge = 7,
  kCount = 8,
  kDivergence = 9,  // the target is a teacher's logits
  // Two more pointwise losses. The second is a user's, whose kernels are compiled at run time.
  kFocal = 10,
  kUser = 11,
};

// What one walk over the rows computes.
enum class Pass : uint8_t {
  kLoss,
  kLossAndGradient,
  // Also writes the gradient for a guessed upstream value, if there is an output and the guess is
  // steady. The loss has the same bits either way.
  kLossAndGuess,
  kGradient,               // after kLoss or kLossAndGuess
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
  double factor;  // 1 over the mean's denominator, or 1 for a sum
  double guess;   // the upstream value that the output was written for; NaN if none
  double scale;   // upstream × factor, for the launch that follows
  bool writes_output;
};

XENT_INLINE constexpr int64_t room_for_partials(int64_t rows) {
  return rows + kSparePartials < kMaxPartials ? rows + kSparePartials : kMaxPartials;
}

// The doubles needed at `Problem::state`: the State, then the partial sums of the losses and of the
// weights.
constexpr int64_t state_doubles(int64_t rows) {
  return static_cast<int64_t>(sizeof(State) / sizeof(double)) + 2 * room_for_partials(rows);
}

// Arrays with one value for each row, in the order of the unreduced loss. The untyped ones are of
// the accumulator type. Any may be null.
struct RowArrays {
  const void* sample_weight = nullptr;
  const void* temperature = nullptr;  // divides z; only a slice may have it
  const uint8_t* mask = nullptr;      // 0 in a divergence's ignored rows
  const void* logsumexp_upstream = nullptr;
  const void* entropy_upstream = nullptr;
  void* bare_loss = nullptr;  // the loss before the sample weight, for that weight's gradient
  void* logsumexp = nullptr;  // the three stats are all given, or none
  void* entropy = nullptr;
  int64_t* argmax = nullptr;

  // With these, a pass writes each row's gradient divided by a scale, and that scale here. It is 0
  // for an ignored row. Only float16 logits and the kernels of summed_row.h may have them.
  float* row_scales = nullptr;
  // Beside `row_scales`: a bound on Σ|q| for each row that may have a negative target mass q.
  const float* signed_masses = nullptr;
};

// The gradients of several ids in each row, which replace those of a walk (see ids.h).
struct IdEntries {
  int64_t count = 0;               // for each row
  int32_t* classes = nullptr;      // −1 where there is nothing to write
  void* values = nullptr;          // of the accumulator type
  const float* largest = nullptr;  // each row's value of the largest magnitude, for the GEMM
};

// The softmax takes z = rate·v, where v is the logit x, or under a cap tanh(steepness·x / 2).
struct ScaleAndCap {
  double rate = 1;
  double steepness = 0;
  bool capped = false;

  // A `softcap` of 0 means no cap.
  void set_transform(double scale, double softcap) {
    capped = softcap > 0;
    rate = capped ? softcap : scale;
    steepness = capped ? 2 * scale / softcap : 0;
  }
};

// The options that most calls leave at their defaults.
struct Extras : ScaleAndCap {
  double z_loss = 0;
  // Whether the result is the label's log-probability, and not the loss. Such a problem is a slice,
  // and the order of a row's sums follows from its classes and its dtype alone.
  bool gives_log_probs = false;
  bool keeps_stats = false;  // the same in forward and backward, so that both take one kernel
  RowArrays rows;
  IdEntries entries;

  // These four are for a slice of the classes (see slice.h).
  int32_t first_class = 0;
  int32_t other_slices = 0;
  const void* other_slice_records = nullptr;  // indexed by [slice][row]
  void* slice_records = nullptr;              // this slice's; may alias the others
};

struct DivergenceOptions {
  double beta = 0;        // the teacher's share of the mixture
  double log2_limit = 0;  // −log₂(1 − β), the most that the student has over the mixture
  ScaleAndCap teacher;
};

constexpr int kMaxOperands = 4;
constexpr int kMaxNumbers = 16;

// What a pointwise loss has beside its first two operands, the logits and the target. It needs no
// row's upstream gradient or position, so two arrays borrow those fields of Offsets. An unreduced
// loss and every gradient use Offsets::output.
struct Pointwise {
  AnyArray third;                            // at Offsets::position
  AnyArray fourth;                           // at Offsets::fourth
  AnyArray weight;                           // at Offsets::upstream
  AnyArray later_outputs[kMaxOperands - 1];  // for each gradient after the first
  double ignored = NAN;                      // the target that does not count
  double numbers[kMaxNumbers] = {};          // such as a margin
};

struct Problem {
  int64_t rows = 0;
  int32_t classes = 0;
  int32_t all_classes = 0;  // more than `classes` in a slice; labels and weights count these

  Operand logits;
  Operand target;                // labels if it is an integer type, else probabilities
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

  // These come last, since kernels seldom read most of their fields.
  RowLayout layout;
  Extras extras;
  Pointwise pointwise;
  DivergenceOptions divergence;

  XENT_INLINE bool is_divergence() const { return function == Function::kDivergence; }
  XENT_INLINE bool is_pointwise() const {
    return function >= Function::kBinary && !is_divergence();
  }
  XENT_INLINE bool has_dense_target() const {
    return function == Function::kCrossEntropy ? !has_labels()
                                               : function >= Function::kSoftmaxBackward;
  }
  XENT_INLINE bool is_slice() const {
    return all_classes > classes || extras.slice_records != nullptr;
  }
  XENT_INLINE bool has_labels() const { return !is_floating(target.dtype); }
  // Whether the labels are int64 and lie along one axis, so that a row's is one load.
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
