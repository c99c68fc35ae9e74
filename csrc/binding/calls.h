// The arguments of each of `_C`'s kernel functions, by their keywords. `_C.pyi` has the same
// lists, and the problems in core/ explain the fields.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "binding/stable_torch.h"
#include "core/problem.h"
#include "cuda/host/user_kernels.h"

namespace xent::binding {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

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

// Each call has a `for_each_keyword`, which calls `visit(name, member pointer)`.
#define XENT_KEYWORD(name) visit(#name, &Call::name)

// What every kernel of a cross-entropy or a divergence takes: its rows, and Python's `Extras`.
struct LossCall {
  const Settings* settings = nullptr;
  MaybeTensor input, target, weight, upstream, state;
  MaybeTensor sample_weight, temperature, mask, bare_loss, logsumexp, entropy, argmax;
  MaybeTensor logsumexp_upstream, entropy_upstream, row_scales, signed_masses;
  MaybeTensor entry_classes, entry_values, largest_entry, slice_records, other_slice_records;
  int64_t first_class = 0, all_classes = 0;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    XENT_KEYWORD(settings), XENT_KEYWORD(input), XENT_KEYWORD(target), XENT_KEYWORD(weight);
    XENT_KEYWORD(upstream), XENT_KEYWORD(state), XENT_KEYWORD(sample_weight);
    XENT_KEYWORD(temperature), XENT_KEYWORD(mask), XENT_KEYWORD(bare_loss);
    XENT_KEYWORD(logsumexp), XENT_KEYWORD(entropy), XENT_KEYWORD(argmax);
    XENT_KEYWORD(logsumexp_upstream), XENT_KEYWORD(entropy_upstream), XENT_KEYWORD(row_scales);
    XENT_KEYWORD(signed_masses), XENT_KEYWORD(entry_classes), XENT_KEYWORD(entry_values);
    XENT_KEYWORD(largest_entry), XENT_KEYWORD(slice_records), XENT_KEYWORD(other_slice_records);
    XENT_KEYWORD(first_class), XENT_KEYWORD(all_classes);
  }
};

struct LossOnLogitsCall : LossCall {
  int64_t which_pass = 0, derivative = 0, accumulate = 0;
  MaybeTensor normalizer, loss, output;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    LossCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(which_pass), XENT_KEYWORD(derivative), XENT_KEYWORD(accumulate);
    XENT_KEYWORD(normalizer), XENT_KEYWORD(loss), XENT_KEYWORD(output);
  }
};

struct SoftmaxCall {
  const Settings* settings = nullptr;
  MaybeTensor input, upstream, loss, output;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    XENT_KEYWORD(settings), XENT_KEYWORD(input), XENT_KEYWORD(upstream);
    XENT_KEYWORD(loss), XENT_KEYWORD(output);
  }
};

struct PointwiseCall {
  const Settings* settings = nullptr;
  int64_t which_pass = 0;
  MaybeTensor input, target, third, fourth, weight, normalizer, upstream, state, loss;
  MaybeTensor output, second_output, third_output, fourth_output;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    XENT_KEYWORD(settings), XENT_KEYWORD(which_pass), XENT_KEYWORD(input), XENT_KEYWORD(target);
    XENT_KEYWORD(third), XENT_KEYWORD(fourth), XENT_KEYWORD(weight), XENT_KEYWORD(normalizer);
    XENT_KEYWORD(upstream), XENT_KEYWORD(state), XENT_KEYWORD(loss), XENT_KEYWORD(output);
    XENT_KEYWORD(second_output), XENT_KEYWORD(third_output), XENT_KEYWORD(fourth_output);
  }
};

struct IdsCall : LossCall {
  int64_t step = 0, ids_are_sorted = 0;
  MaybeTensor ids, id_logits, id_values;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    LossCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(step), XENT_KEYWORD(ids_are_sorted);
    XENT_KEYWORD(ids), XENT_KEYWORD(id_logits), XENT_KEYWORD(id_values);
  }
};

struct IdSoftmaxCall : LossCall {
  int64_t step = 0, targets = 0;
  MaybeTensor ids, order, id_logits, values, output;
  MaybeTensor rest_upstream, rest_entropy_upstream, temperature_gradient, records_for_gradient;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    LossCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(step), XENT_KEYWORD(targets), XENT_KEYWORD(ids), XENT_KEYWORD(order);
    XENT_KEYWORD(id_logits), XENT_KEYWORD(values), XENT_KEYWORD(output);
    XENT_KEYWORD(rest_upstream), XENT_KEYWORD(rest_entropy_upstream);
    XENT_KEYWORD(temperature_gradient), XENT_KEYWORD(records_for_gradient);
  }
};

struct SegmentCall : LossCall {
  int64_t has_partials = 0;
  MaybeTensor partials, left_out, top_indices, top_logits;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    LossCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(has_partials), XENT_KEYWORD(partials), XENT_KEYWORD(left_out);
    XENT_KEYWORD(top_indices), XENT_KEYWORD(top_logits);
  }
};

// A loss on the logits of the first `classes` rows of a weight. `input` is the hidden states.
struct LayerCall : LossCall {
  int64_t classes = 0;
  MaybeTensor linear_weight, linear_bias;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    LossCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(classes), XENT_KEYWORD(linear_weight), XENT_KEYWORD(linear_bias);
  }
};

// With `left_out`, which is sorted ids, the record is that of the other classes.
struct GemmCall : LayerCall {
  MaybeTensor tile, scratch, left_out, left_out_starts;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    LayerCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(tile), XENT_KEYWORD(scratch), XENT_KEYWORD(left_out);
    XENT_KEYWORD(left_out_starts);
  }
};

// Its `tile` is the float32 logits.
struct GemmLogitsCall : GemmCall {
  MaybeTensor partials;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    GemmCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(partials);
  }
};

struct GemmForwardCall : GemmCall {
  MaybeTensor shifts;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    GemmCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(shifts);
  }
};

struct GemmBackwardCall : GemmForwardCall {
  int64_t source = 0;
  MaybeTensor row_offsets;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    GemmForwardCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(source), XENT_KEYWORD(row_offsets);
  }
};

// The same two for the FP8 backward pass. Their `tile` is the tail's bytes.
struct TailForwardCall : GemmCall {
  MaybeTensor exponents;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    GemmCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(exponents);
  }
};

struct TailBackwardCall : TailForwardCall {
  int64_t source = 0;
  MaybeTensor row_offsets, tail_rows, exact_indices, exact_values;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    TailForwardCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(source), XENT_KEYWORD(row_offsets), XENT_KEYWORD(tail_rows);
    XENT_KEYWORD(exact_indices), XENT_KEYWORD(exact_values);
  }
};

// `converted` has `converted_weight_bytes`.
struct WeightConversionCall {
  MaybeTensor linear_weight, converted;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    XENT_KEYWORD(linear_weight), XENT_KEYWORD(converted);
  }
};

// What each product of a tail takes.
struct TailProductCall {
  int64_t classes = 0;
  MaybeTensor tile, exponents, tail_rows, sums;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    XENT_KEYWORD(classes), XENT_KEYWORD(tile), XENT_KEYWORD(exponents), XENT_KEYWORD(tail_rows);
    XENT_KEYWORD(sums);
  }
};

struct TailGemmCall : TailProductCall {
  int64_t adds = 0;
  MaybeTensor left, right, scratch;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    TailProductCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(adds), XENT_KEYWORD(left), XENT_KEYWORD(right), XENT_KEYWORD(scratch);
  }
};

struct InputProductCall : TailGemmCall {
  MaybeTensor converted;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    TailGemmCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(converted);
  }
};

struct WeightProductCall : TailGemmCall {
  MaybeTensor input, row_scales;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    TailGemmCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(input), XENT_KEYWORD(row_scales);
  }
};

struct BiasProductCall : TailProductCall {
  MaybeTensor row_scales;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    TailProductCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(row_scales);
  }
};

// No index may be negative. The operands are rounded to the dtype of `input`.
struct SparseLogitsCall {
  MaybeTensor indices, values, input, linear_weight, linear_bias;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    XENT_KEYWORD(indices), XENT_KEYWORD(values), XENT_KEYWORD(input);
    XENT_KEYWORD(linear_weight), XENT_KEYWORD(linear_bias);
  }
};

// The weight is rounded to the dtype of `like`.
struct SparseInputCall {
  MaybeTensor indices, values, linear_weight, like, sums;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    XENT_KEYWORD(indices), XENT_KEYWORD(values), XENT_KEYWORD(linear_weight), XENT_KEYWORD(like);
    XENT_KEYWORD(sums);
  }
};

// `indices` and `order` are the results of a stable sort of all the indices.
struct SparseWeightCall {
  MaybeTensor indices, order, values, input, row_scales, sums, chunk_sums;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    XENT_KEYWORD(indices), XENT_KEYWORD(order), XENT_KEYWORD(values), XENT_KEYWORD(input);
    XENT_KEYWORD(row_scales), XENT_KEYWORD(sums), XENT_KEYWORD(chunk_sums);
  }
};

// `input` is a tile of logits with its padding, and `output` the same memory in the narrower dtype.
struct NarrowingCall : LossCall {
  int64_t classes = 0;
  MaybeTensor output;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    LossCall::for_each_keyword<Call>(visit);
    XENT_KEYWORD(classes), XENT_KEYWORD(output);
  }
};

struct InputScalingCall {
  MaybeTensor input, row_scales, result, sizes, last_divisor, divisors;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    XENT_KEYWORD(input), XENT_KEYWORD(row_scales), XENT_KEYWORD(result);
    XENT_KEYWORD(sizes), XENT_KEYWORD(last_divisor), XENT_KEYWORD(divisors);
  }
};

// The values of `places` must be rows of `result`.
struct RoundingCall {
  MaybeTensor sums, scales, places, result;

  template <class Call, class Visit>
  static void for_each_keyword(const Visit& visit) {
    XENT_KEYWORD(sums), XENT_KEYWORD(scales), XENT_KEYWORD(places), XENT_KEYWORD(result);
  }
};

#undef XENT_KEYWORD

}  // namespace xent::binding
