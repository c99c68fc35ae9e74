// The problems of the linear forms' own kernels.
#include <cstdint>

#include "binding/describe.h"
#include "binding/describe_loss.h"
#include "binding/describe_tail.h"

namespace xent::binding {
namespace {

// Describes the loss on one tile, which has `classes` of its own and no array of logits.
Problem describe_tile_loss(const LossCall& call, Pass pass, int64_t classes, Describer& describer) {
  Problem loss = describe_options(call, pass);
  require(classes >= 0 && classes <= call.all_classes, "classes");
  loss.rows = describer.rows();
  loss.classes = static_cast<int32_t>(classes);
  loss.logits.dtype = DType::kBFloat16;
  require(call.input->dim() == 2 && loss.rows <= kMaxClasses, "input");
  describe_arrays(call, describer, loss);
  require_plain_labels(call, loss);
  require(call.slice_records.has_value(), "slice_records");
  require(loss.computes_loss() || loss.reduction != Reduction::kMean || call.state, "state");
  require(loss.extras.keeps_stats || !call.entropy_upstream, "entropy_upstream");
  return loss;
}

gemm::GemmProblem describe_layer(const GemmCall& call, Pass pass, Describer& describer) {
  gemm::GemmProblem problem;
  const Problem& loss = problem.loss = describe_tile_loss(call, pass, call.classes, describer);
  const int32_t hidden = problem.hidden = describer.classes();
  const Tensor& weight = given(call.linear_weight, "linear_weight");
  require(weight.dim() == 2 && hidden > 0 && weight.size(1) == hidden, "linear_weight");
  problem.input = aligned_matrix<const BFloat16>(describer, call.input, "input", loss.rows, hidden);
  problem.linear_weight =
      aligned_matrix<const BFloat16>(describer, weight, "linear_weight", loss.classes, hidden);
  problem.bias = describer.typed<const BFloat16>(call.linear_bias, "linear_bias", loss.classes);
  if (call.left_out) {
    require(loss.extras.gives_log_probs, "left_out");
    problem.left_out = describe_sorted_ids(*call.left_out, "left_out", loss.rows, describer);
    problem.left_out_starts =
        describer.typed<const int32_t>(given(call.left_out_starts, "left_out_starts"),
                                       "left_out_starts", loss.rows * (problem.class_tiles() + 1));
  }
  return problem;
}

void describe_scratch(const MaybeTensor& tensor, const Describer& describer,
                      gemm::GemmProblem& problem) {
  const Problem& loss = problem.loss;
  const int64_t length = gemm::scratch_floats(loss.rows, loss.computes_loss() ? loss.classes : 0,
                                              problem.values_in_partial());
  float* scratch = describer.typed<float>(given(tensor, "scratch"), "scratch", length);
  problem.schedule = reinterpret_cast<int32_t*>(scratch);
  if (loss.computes_loss()) problem.scratch = scratch + gemm::schedule_words(loss.rows);
}

gemm::GemmProblem describe_gemm(const TailForwardCall& call, Pass pass, Describer& describer) {
  auto problem = describe_layer(call, pass, describer);
  problem.tail = describe_tail(call.tile, call.exponents, call.classes, describer);
  require(problem.tail.rows == problem.loss.rows, "tile");
  describe_scratch(call.scratch, describer, problem);
  return problem;
}

gemm::GemmProblem describe_gemm(const GemmForwardCall& call, Pass pass, Describer& describer) {
  auto problem = describe_layer(call, pass, describer);
  const Problem& loss = problem.loss;
  if (call.tile) {
    const int64_t pitch = call.tile->dim() == 2 ? call.tile->size(1) : -1;
    require(pitch >= loss.classes && pitch <= round_up(loss.classes, gemm::kTileClasses), "tile");
    problem.pitch = static_cast<int32_t>(pitch);
    problem.tile = aligned_matrix<BFloat16>(describer, call.tile, "tile", loss.rows, pitch);
    require(call.shifts.has_value(), "shifts");
  }
  problem.shifts = describer.typed<float>(call.shifts, "shifts", loss.rows);
  describe_scratch(call.scratch, describer, problem);
  return problem;
}

bool is_16_bit(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

}  // namespace

gemm::GemmProblem describe(const GemmForwardCall& call) {
  Describer describer(given(call.input, "input"), 1);
  return describe_gemm(call, Pass::kLoss, describer);
}

gemm::GemmProblem describe(const GemmBackwardCall& call) {
  Describer describer(given(call.input, "input"), 1);
  gemm::GemmProblem problem = describe_gemm(call, Pass::kGradient, describer);
  problem.source = checked_enum("source", call.source, gemm::Source::kExact);
  problem.row_offsets = describer.typed<float>(call.row_offsets, "row_offsets", problem.loss.rows);
  require(call.tile && call.row_scales, "tile");
  require(!call.row_offsets || !(call.weight || call.entropy_upstream), "row_offsets");
  require(problem.source != gemm::Source::kExact || call.entropy_upstream, "source");
  // A cap's slope hides the logit.
  require(!problem.loss.extras.capped || !(problem.rewrites_tile() || call.row_offsets), "source");
  return problem;
}

gemm::GemmProblem describe(const TailForwardCall& call) {
  Describer describer(given(call.input, "input"), 1);
  return describe_gemm(call, Pass::kLoss, describer);
}

gemm::GemmProblem describe(const TailBackwardCall& call) {
  Describer describer(given(call.input, "input"), 1);
  gemm::GemmProblem problem = describe_gemm(call, Pass::kGradient, describer);
  const Problem& loss = problem.loss;
  problem.source = checked_enum("source", call.source, gemm::Source::kRecomputed);
  problem.row_offsets = describer.typed<float>(call.row_offsets, "row_offsets", loss.rows);
  problem.tail.of_rows = describe_tail_rows(call.tail_rows, loss.rows, describer);
  problem.entries = describe_entries(call.exact_indices, call.exact_values, loss.classes,
                                     DType::kBFloat16, describer);
  require(problem.entries.rows == loss.rows &&
              problem.entries.slots == gemm::kExactSlots + loss.extras.entries.count,
          "exact_values");
  require(call.row_scales && !call.entropy_upstream, "row_scales");
  require(!problem.is_smoothed() || (call.row_offsets && !loss.extras.capped), "row_offsets");
  return problem;
}

gemm::GemmProblem describe(const GemmLogitsCall& call) {
  Describer describer(given(call.input, "input"), 1);
  auto problem = describe_layer(call, Pass::kLoss, describer);
  const Problem& loss = problem.loss;
  require(!loss.extras.keeps_stats, "settings");
  problem.pitch = round_up(loss.classes, gemm::kTileClasses);
  require(given(call.tile, "tile").dim() == 2 && call.tile->size(1) == problem.pitch, "tile");
  problem.logits = aligned_matrix<float>(describer, call.tile, "tile", loss.rows, problem.pitch);
  problem.scratch =
      describer.typed<float>(given(call.partials, "partials"), "partials",
                             loss.rows * problem.class_tiles() * segment_values(false));
  problem.schedule = reinterpret_cast<int32_t*>(describer.typed<float>(
      given(call.scratch, "scratch"), "scratch", gemm::schedule_words(loss.rows)));
  return problem;
}

NarrowingProblem describe(const NarrowingCall& call) {
  Describer describer(given(call.input, "input"), 1);
  NarrowingProblem problem;
  problem.loss = describe_tile_loss(call, Pass::kGradient, call.classes, describer);
  problem.pitch = describer.classes();
  require(problem.loss.extras.gives_log_probs && problem.loss.classes <= problem.pitch, "classes");
  const int64_t rows = problem.loss.rows;
  problem.tile = call.input->is_cpu()
                     ? describer.typed<float>(call.input, "input", rows * problem.pitch)
                     : aligned_matrix<float>(describer, call.input, "input", rows, problem.pitch);
  const AnyArray output = describer.array(given(call.output, "output"), "output", true);
  require(is_16_bit(output.dtype) && output.data == problem.tile, "output");
  problem.dtype = output.dtype;
  return problem;
}

InputScaling describe(const InputScalingCall& call) {
  const Tensor& result = given(call.result, "result");
  const Describer describer(result, 1);
  InputScaling scaling;
  scaling.rows = given(call.row_scales, "row_scales").numel();
  scaling.result_rows = describer.rows();
  scaling.columns = describer.classes();
  const AnyArray array = describer.flat(result, "result", scaling.rows * scaling.columns, true);
  const bool is_in_packs =
      scaling.columns % gemm::kAlignment == 0 && reinterpret_cast<uintptr_t>(array.data) % 16 == 0;
  require(is_16_bit(array.dtype) && scaling.rows <= scaling.result_rows &&
              (is_in_packs || result.is_cpu()) && (call.input || scaling.columns == kScaleParts),
          "result");
  scaling.dtype = array.dtype;
  scaling.result = array.data;
  scaling.input =
      describer.data(call.input, "input", array.dtype, scaling.rows * scaling.columns, false);
  scaling.row_scales = describer.typed<const float>(call.row_scales, "row_scales", scaling.rows);
  scaling.sizes = describer.typed<const Half>(call.sizes, "sizes", scaling.rows);
  scaling.last_divisor = describer.typed<const float>(call.last_divisor, "last_divisor", 1);
  scaling.divisors = describer.typed<float>(call.divisors, "divisors", 2);
  return scaling;
}

cuda::Rounding describe(const RoundingCall& call) {
  const Tensor& sums = given(call.sums, "sums");
  const Tensor& scales = given(call.scales, "scales");
  require(sums.dim() == 2 && !sums.is_cpu(), "sums");
  const Describer describer(sums, 1);
  cuda::Rounding job;
  job.rows = sums.size(0);
  job.columns = sums.size(1);
  job.pitch = sums.strides()[0];
  job.scales_each_row = scales.numel() != 1;
  const AnyArray of_sums = describer.array(sums, "sums", false);
  require(of_sums.dtype == DType::kFloat32 && (job.columns < 2 || sums.strides()[1] == 1), "sums");
  job.sums = of_sums.as<float>();
  job.scales = describer.typed<const float>(scales, "scales", job.scales_each_row ? job.rows : 1);
  job.places = describer.typed<const int64_t>(call.places, "places", job.rows);
  job.result = describer.flat(given(call.result, "result"), "result", job.rows * job.columns, true);
  require(job.result.dtype <= DType::kFloat32, "result");
  return job;
}

}  // namespace xent::binding
