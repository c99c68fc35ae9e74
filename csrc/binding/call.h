// One call as Python describes it. The fields have the names of `_C.Settings` and of the keywords
// of `_C.run`.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "binding/stable_torch.h"
#include "core/gemm/problem.h"
#include "core/ids.h"
#include "core/prescale.h"
#include "core/problem.h"
#include "cuda/host/user_kernels.h"

namespace xent::binding {

using torch::stable::Tensor;

// The options that every pass of a call shares. Python builds this once and keeps it.
struct Settings {
  Function function;
  Reduction reduction;
  int64_t dim;  // the class axis, not negative

  // Cross-entropy only.
  int64_t ignore_index;
  double smoothing;
  double logit_scale;
  double softcap;  // 0 for none
  double z_loss;
  bool from_logits;
  bool keeps_stats;
  bool gives_log_probs;

  // A divergence has these three, and `logit_scale`, `softcap` and `keeps_stats` for its student.
  double beta;
  double teacher_logit_scale;
  double teacher_softcap;

  // Pointwise losses only.
  std::vector<double> numbers;
  double ignored_target;  // NaN for none
  std::optional<cuda::UserKernels> user_kernels;
};

// What changes from pass to pass. Problem, Extras and RowArrays explain the fields.
struct Call {
  Pass pass = Pass::kLoss;
  Derivative derivative = Derivative::kLogits;
  bool accumulate = false;
  int64_t first_class = 0;
  int64_t all_classes = 0;

  std::optional<Tensor> input, target, weight, normalizer, upstream;
  std::optional<Tensor> state, loss, output;
  std::optional<Tensor> third, fourth, second_output, third_output, fourth_output;
  std::optional<Tensor> sample_weight, temperature, mask;
  std::optional<Tensor> logsumexp_upstream, entropy_upstream;
  std::optional<Tensor> entry_classes, entry_values, largest_entry;
  std::optional<Tensor> bare_loss, logsumexp, entropy, argmax;
  std::optional<Tensor> slice_records, other_slice_records;

  // With a `linear_weight`, the call is a GemmProblem on its first `classes` rows.
  gemm::Source source = gemm::Source::kKept;
  int64_t classes = 0;
  std::optional<Tensor> linear_weight, linear_bias, tile, shifts, scratch;
  std::optional<Tensor> row_scales, scaled_input, scaled_ones;

  // With `ids`, the call is an IdsProblem.
  IdStep step = IdStep::kChooseLabels;
  bool ids_are_sorted = false;
  std::optional<Tensor> ids, id_logits, id_values;

  // With `factors`, the call is a PrescaleProblem. `output` and `row_scales` are then its
  // `upstreams` and `inverses`.
  Sharing sharing = Sharing::kAll;
  double ceiling = 1;
  double label_share = 0;
  std::optional<Tensor> factors, masses, other_bounds, input_sizes, input_factors;
};

}  // namespace xent::binding
