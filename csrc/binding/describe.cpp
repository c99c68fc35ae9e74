#include "binding/describe.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "binding/describer.h"
#include "core/slice.h"

namespace xent::binding {
namespace {

void describe_logits(const Tensor& input, Describer& describer, Problem& problem) {
  problem.rows = describer.rows();
  problem.classes = describer.classes();
  problem.all_classes = std::max(problem.all_classes, problem.classes);
  problem.logits = describer.per_class(input, "input", &Offsets::logits);
}

void describe_loss(const Tensor& loss, const Describer& describer, Problem& problem) {
  problem.loss = describer.flat(loss, "loss", problem.sums_loss() ? 1 : problem.rows, true);
  require(is_floating(problem.loss.dtype), "loss");
}

void describe_output(const Tensor& output, Describer& describer, Problem& problem) {
  problem.output = describer.per_class(output, "output", &Offsets::output, true);
  require(problem.derivative != Derivative::kLogits || problem.output.dtype == problem.logits.dtype,
          "output");
}

void describe_upstream(const Tensor& upstream, Describer& describer, Problem& problem) {
  if (problem.pass == Pass::kGradient && upstream.dim() > 0) {
    problem.upstream.array = describer.per_row(upstream, "upstream", &Offsets::upstream);
    require(is_floating(problem.upstream.array.dtype), "upstream");
  } else {
    problem.upstream = describer.number(upstream, "upstream");
  }
}

void describe_state(const Tensor& tensor, const Describer& describer, Problem& problem) {
  // A pass of kGradient reads only the mean's factor, which is the state's first value.
  const int64_t factors = problem.reduction == Reduction::kMean ? 1 : 0;
  const int64_t room = problem.pass == Pass::kGradient ? factors : state_doubles(problem.rows);
  const AnyArray state = describer.flat(tensor, "state", room, true);
  require(state.dtype == DType::kFloat64, "state");
  problem.state = state.as<State>();
}

void describe_rows(const Call& call, const Describer& describer, Problem& problem) {
  const auto data = [&](const std::optional<Tensor>& tensor, const char* name, bool written,
                        DType dtype, int64_t per_row = 1) {
    return describer.data(tensor, name, dtype, problem.rows * per_row, written);
  };
  const DType wide = accumulator_of(problem.logits.dtype);
  const bool has_stats = call.argmax.has_value();
  require(has_stats == call.logsumexp.has_value() && has_stats == call.entropy.has_value(),
          "argmax");
  // A gradient's pass may leave the stats out of its sums, so it must not write them again.
  const auto result = [&](const std::optional<Tensor>& tensor, const char* name, DType dtype) {
    return problem.computes_loss() ? data(tensor, name, true, dtype) : nullptr;
  };
  Extras& extras = problem.extras;
  extras.rows = {data(call.sample_weight, "sample_weight", false, wide),
                 data(call.temperature, "temperature", false, wide),
                 describer.typed<const uint8_t>(call.mask, "mask", problem.rows),
                 data(call.logsumexp_upstream, "logsumexp_upstream", false, wide),
                 data(call.entropy_upstream, "entropy_upstream", false, wide),
                 result(call.bare_loss, "bare_loss", wide),
                 result(call.logsumexp, "logsumexp", wide),
                 result(call.entropy, "entropy", wide),
                 static_cast<int64_t*>(result(call.argmax, "argmax", DType::kInt64))};
  if (call.entry_classes) {
    const int64_t count = call.entry_classes->size(call.entry_classes->dim() - 1);
    extras.entries = {
        count, describer.typed<int32_t>(call.entry_classes, "entry_classes", problem.rows * count),
        data(given(call.entry_values, "entry_values"), "entry_values", true, wide, count),
        describer.typed<const float>(call.largest_entry, "largest_entry", problem.rows)};
  }
  extras.slice_records = data(call.slice_records, "slice_records", true, wide, kSliceRecordValues);
  if (call.other_slice_records && problem.rows > 0) {
    const int64_t slices = call.other_slice_records->numel() / (problem.rows * kSliceRecordValues);
    extras.other_slices = static_cast<int32_t>(slices);
    extras.other_slice_records = data(call.other_slice_records, "other_slice_records", false, wide,
                                      slices * kSliceRecordValues);
  }
}

void describe_options(const Settings& settings, const Call& call, Problem& problem) {
  require(call.first_class >= 0 && call.first_class <= call.all_classes &&
              call.all_classes <= kMaxClasses,
          "all_classes");
  problem.all_classes = static_cast<int32_t>(call.all_classes);
  problem.extras.first_class = static_cast<int32_t>(call.first_class);
  problem.derivative = call.derivative;
  problem.accumulate = call.accumulate;
  problem.ignore_index = settings.ignore_index;
  problem.smoothing = settings.smoothing;
  problem.from_logits = settings.from_logits;
  problem.extras.set_transform(settings.logit_scale, settings.softcap);
  problem.extras.z_loss = settings.z_loss;
  problem.extras.keeps_stats = settings.keeps_stats;
  problem.extras.gives_log_probs = settings.gives_log_probs;
  problem.divergence.beta = settings.beta;
  problem.divergence.log2_limit = -std::log1p(-settings.beta) / kLn2;
  problem.divergence.teacher.set_transform(settings.teacher_logit_scale, settings.teacher_softcap);
}

// Describes what a cross-entropy or a divergence has beside its logits.
void describe_arrays(const Call& call, Describer& describer, Problem& problem) {
  require(problem.extras.first_class <= problem.all_classes - problem.classes, "first_class");
  require(!problem.is_slice() || problem.pass == Pass::kLoss || problem.pass == Pass::kGradient,
          "all_classes");
  const Tensor& target = given(call.target, "target");
  problem.target = is_floating(dtype_of(target, "target"))
                       ? describer.per_class(target, "target", &Offsets::target)
                       : Operand{describer.per_row(target, "target", &Offsets::target)};

  if (call.weight) {
    const AnyArray weight = describer.flat(*call.weight, "weight", problem.all_classes, false);
    require(weight.dtype == accumulator_of(problem.logits.dtype), "weight");
    problem.weight = weight.data;
  }
  problem.has_normalizer = call.normalizer.has_value();
  if (call.normalizer) problem.normalizer = describer.number(*call.normalizer, "normalizer");
  if (call.upstream) describe_upstream(*call.upstream, describer, problem);
  if (call.loss) describe_loss(*call.loss, describer, problem);
  if (call.output) describe_output(*call.output, describer, problem);
  if (call.state) describe_state(*call.state, describer, problem);
  describe_rows(call, describer, problem);
  problem.layout = describer.layout();
}

void describe_cross_entropy(const Settings& settings, const Call& call, Problem& problem) {
  require(call.state.has_value(), "state");
  describe_options(settings, call, problem);
  Describer describer(given(call.input, "input"), settings.dim);
  describe_logits(*call.input, describer, problem);
  describe_arrays(call, describer, problem);
  const bool is_labelled_slice = problem.has_labels() && call.slice_records;
  require(settings.gives_log_probs ? is_labelled_slice : !call.temperature, "slice_records");
  require(!problem.is_divergence() || !(problem.has_labels() || problem.is_slice()), "target");
}

// Describes the loss of a GEMM problem, whose logits have no array.
void describe_gemm_loss(const Settings& settings, const Call& call, Describer& describer,
                        Problem& loss) {
  const Tensor& linear_weight = *call.linear_weight;
  require(linear_weight.dim() == 2 && call.classes >= 0 && call.classes <= linear_weight.size(0) &&
              call.classes <= call.all_classes,
          "classes");
  require(call.pass == Pass::kLoss || call.pass == Pass::kGradient, "pass");
  loss.pass = call.pass;
  loss.reduction = settings.reduction;
  describe_options(settings, call, loss);
  loss.rows = describer.rows();
  loss.classes = static_cast<int32_t>(call.classes);
  loss.logits.dtype = DType::kBFloat16;
  require(loss.rows <= kMaxClasses && !call.output && !call.loss, "input");
  describe_arrays(call, describer, loss);
  require(loss.target.dtype == DType::kInt64 && call.target->is_contiguous(), "target");
  require(loss.computes_loss() || loss.reduction != Reduction::kMean || call.state, "state");
}

template <class T>
T* aligned_matrix(const Describer& describer, const std::optional<Tensor>& tensor, const char* name,
                  int64_t rows, int64_t columns) {
  T* first = describer.typed<T>(tensor, name, rows * columns);
  const auto elements = reinterpret_cast<uintptr_t>(first) / sizeof(T);
  require(elements % gemm::kAlignment == 0 && columns % gemm::kAlignment == 0, name);
  return first;
}

// Describes the linear layer of a GemmProblem or an IdsProblem, whose loss has been described.
template <class LayerProblem>
void describe_layer(const Call& call, const Describer& describer, LayerProblem& problem) {
  const int32_t hidden = problem.hidden = describer.classes();
  const int32_t classes = problem.loss.classes;
  require(call.input->dim() == 2 && hidden > 0 && call.linear_weight->size(1) == hidden,
          "linear_weight");
  problem.input =
      aligned_matrix<const BFloat16>(describer, call.input, "input", problem.loss.rows, hidden);
  problem.linear_weight = aligned_matrix<const BFloat16>(describer, call.linear_weight,
                                                         "linear_weight", classes, hidden);
  problem.bias = describer.typed<const BFloat16>(call.linear_bias, "linear_bias", classes);
}

// Each gradient has its operand's dtype, and all have the same strides.
void describe_pointwise_outputs(const Call& call, Describer& describer, Problem& problem) {
  problem.output = describer.per_class(*call.output, "output", &Offsets::output, true);
  require(problem.function == Function::kUser || problem.output.dtype == problem.logits.dtype,
          "output");
  AnyArray* array = problem.pointwise.later_outputs;
  for (const auto* later : {&call.second_output, &call.third_output, &call.fourth_output}) {
    if (!later->has_value()) return;
    require((*later)->strides().equals(call.output->strides()), "second_output");
    *array++ = describer.per_class(**later, "second_output", &Offsets::output, true);
  }
}

// Python has broadcast the operands and the weight to one shape.
void describe_pointwise(const Settings& settings, const Call& call, Problem& problem) {
  Pointwise& pointwise = problem.pointwise;
  require(settings.numbers.size() <= kMaxNumbers, "numbers");
  std::copy(settings.numbers.begin(), settings.numbers.end(), pointwise.numbers);
  pointwise.ignored = settings.ignored_target;

  Describer describer(given(call.input, "input"));
  describe_logits(*call.input, describer, problem);
  const Tensor& target = given(call.target, "target");
  problem.target = Operand{describer.per_row(target, "target", &Offsets::target)};
  if (call.third) pointwise.third = describer.per_row(*call.third, "third", &Offsets::position);
  if (call.fourth) pointwise.fourth = describer.per_row(*call.fourth, "fourth", &Offsets::fourth);
  if (call.weight) pointwise.weight = describer.per_row(*call.weight, "weight", &Offsets::upstream);
  // A mean always gets a normalizer, so that no step counts an integer target as if it were labels.
  problem.has_normalizer = problem.reduction == Reduction::kMean;
  problem.normalizer = call.normalizer ? describer.number(*call.normalizer, "normalizer")
                                       : Number{{}, static_cast<double>(problem.rows)};
  if (call.upstream) problem.upstream = describer.number(*call.upstream, "upstream");

  require(problem.reduction != Reduction::kNone || problem.pass == Pass::kLoss, "reduction");
  if (problem.sums_loss()) {
    describe_loss(*call.loss, describer, problem);
  } else if (call.loss) {
    problem.loss = describer.per_class(*call.loss, "loss", &Offsets::output, true);
  }
  if (call.output) describe_pointwise_outputs(call, describer, problem);
  describe_state(given(call.state, "state"), describer, problem);
  problem.layout = describer.layout();
}

// The value of kLogsumexp is a pass of kLoss. Every other result is an output of kGradient.
void describe_softmax(const Settings& settings, const Call& call, Problem& problem) {
  Describer describer(given(call.input, "input"), settings.dim);
  describe_logits(*call.input, describer, problem);
  const bool is_logsumexp = problem.function == Function::kLogsumexp;
  require(problem.pass == Pass::kGradient || (is_logsumexp && problem.pass == Pass::kLoss), "pass");
  problem.reduction = is_logsumexp ? Reduction::kNone : Reduction::kSum;
  if (problem.has_dense_target()) {
    const Tensor& upstream = given(call.upstream, "upstream");
    problem.target = describer.per_class(upstream, "upstream", &Offsets::target);
    require(problem.target.dtype == problem.logits.dtype, "upstream");
  } else if (is_logsumexp && call.upstream) {
    describe_upstream(*call.upstream, describer, problem);
  }
  if (problem.computes_loss()) {
    describe_loss(*call.loss, describer, problem);
  } else {
    describe_output(*call.output, describer, problem);
  }
  problem.layout = describer.layout();
}

}  // namespace

Problem describe(const Settings& settings, const Call& call) {
  Problem problem;
  problem.function = settings.function;
  problem.reduction = settings.reduction;
  problem.pass = call.pass;
  require(problem.computes_loss() == call.loss.has_value(), "loss");
  require(problem.computes_loss() || call.output, "output");
  if (problem.function == Function::kCrossEntropy || problem.is_divergence()) {
    describe_cross_entropy(settings, call, problem);
  } else if (problem.is_pointwise()) {
    describe_pointwise(settings, call, problem);
  } else {
    describe_softmax(settings, call, problem);
  }
  return problem;
}

gemm::GemmProblem describe_gemm(const Settings& settings, const Call& call) {
  const Tensor& input = given(call.input, "input");
  Describer describer(input, 1);
  gemm::GemmProblem problem;
  describe_gemm_loss(settings, call, describer, problem.loss);
  const Problem& loss = problem.loss;
  describe_layer(call, describer, problem);
  require(call.slice_records.has_value(), "slice_records");
  problem.source = call.source;

  const auto floats = [&](const std::optional<Tensor>& tensor, const char* name, int64_t length) {
    return describer.typed<float>(tensor, name, length);
  };
  const auto matrix = [&](const std::optional<Tensor>& tensor, const char* name, int64_t columns) {
    return aligned_matrix<BFloat16>(describer, tensor, name, loss.rows, columns);
  };
  if (call.tile) {
    const int64_t pitch = call.tile->dim() == 2 ? call.tile->size(1) : -1;
    require(pitch >= loss.classes && pitch <= round_up(loss.classes, gemm::kTileClasses), "tile");
    problem.pitch = static_cast<int32_t>(pitch);
    problem.tile = matrix(call.tile, "tile", pitch);
    require(call.shifts.has_value(), "shifts");
  }
  problem.shifts = floats(call.shifts, "shifts", loss.rows);

  // Backward keeps no partial records.
  const int64_t length = gemm::scratch_floats(loss.computes_loss() ? loss.rows : 0, loss.classes,
                                              problem.values_in_partial());
  float* scratch = floats(call.scratch, "scratch", length);
  require(call.scratch || !(loss.computes_loss() || problem.checks_logs()), "scratch");
  problem.rows_to_repeat = reinterpret_cast<gemm::RowRange*>(scratch);
  if (loss.computes_loss()) {
    problem.scratch = scratch + gemm::kRowRangeFloats;
    require(problem.source == gemm::Source::kKept, "source");
    return problem;
  }
  require(call.tile.has_value(), "tile");
  require(problem.source != gemm::Source::kExact || call.entropy_upstream, "source");
  require(loss.extras.keeps_stats || !call.entropy_upstream, "entropy_upstream");
  require(!problem.rewrites_tile() || !loss.extras.capped, "source");  // a slope hides the logit
  problem.row_scales = floats(given(call.row_scales, "row_scales"), "row_scales", loss.rows);
  problem.scaled_input = matrix(call.scaled_input, "scaled_input", problem.hidden);
  problem.scaled_ones = matrix(call.scaled_ones, "scaled_ones", gemm::kAlignment);
  return problem;
}

IdsProblem describe_ids(const Settings& settings, const Call& call) {
  IdsProblem problem;
  Problem& loss = problem.loss;
  const IdStep step = problem.step = call.step;
  Describer describer(*call.input, call.linear_weight ? 1 : settings.dim);
  if (call.linear_weight) {
    require(step == IdStep::kGather, "step");
    describe_gemm_loss(settings, call, describer, loss);
    describe_layer(call, describer, problem);
  } else {
    loss.pass = call.pass;
    describe_options(settings, call, loss);
    describe_logits(*call.input, describer, loss);
    describe_arrays(call, describer, loss);
  }
  require(loss.target.dtype == DType::kInt64 && call.target->is_contiguous(), "target");
  require(step < IdStep::kLogProbs || call.slice_records, "slice_records");
  require(call.ids->dim() > 0 && (step == IdStep::kChooseLabels || call.id_logits), "ids");
  require(step < IdStep::kLogProbs || call.id_values, "id_values");

  problem.count = call.ids->size(call.ids->dim() - 1);
  const int64_t length = loss.rows * problem.count;
  const DType wide = accumulator_of(loss.logits.dtype);
  const bool writes = step != IdStep::kEntries;
  require(writes || loss.extras.entries.count == problem.count, "entry_classes");
  problem.ids = describer.typed<const int64_t>(call.ids, "ids", length);
  problem.id_logits = describer.data(call.id_logits, "id_logits", wide, length, writes);
  problem.id_values = describer.data(call.id_values, "id_values", wide, length, writes);
  problem.ids_are_sorted = call.ids_are_sorted;
  return problem;
}

cuda::Rounding describe_rounding(const Tensor& sums, const Tensor& scales,
                                 const std::optional<Tensor>& places, const Tensor& result) {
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
  job.places = describer.typed<const int64_t>(places, "places", job.rows);
  job.result = describer.flat(result, "result", job.rows * job.columns, true);
  require(job.result.dtype <= DType::kFloat32, "result");
  return job;
}

}  // namespace xent::binding
