#include "binding/describe.h"

#include <algorithm>

#include "binding/describe_loss.h"

namespace xent::binding {
namespace {

void describe_loss(const Tensor& loss, const Describer& describer, Problem& problem) {
  problem.loss = describer.flat(loss, "loss", problem.sums_loss() ? 1 : problem.rows, true);
  require(is_floating(problem.loss.dtype), "loss");
}

void describe_output(const Tensor& output, Describer& describer, Problem& problem) {
  problem.output = describer.per_class(output, "output", &Offsets::output, true);
  require(problem.derivative != Derivative::kLogits || problem.output.dtype == problem.logits.dtype,
          "output");
}

// Each gradient has its operand's dtype, and all have the same strides.
void describe_pointwise_outputs(const PointwiseCall& call, Describer& describer, Problem& problem) {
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

template <class Call>
Pass pass_of(const Call& call) {
  const Pass pass = checked_enum("which_pass", call.which_pass, Pass::kGradientUnlessGuessed);
  require((pass <= Pass::kLossAndGuess) == call.loss.has_value(), "loss");
  require(call.loss || call.output, "output");
  return pass;
}

}  // namespace

Problem describe(const LossOnLogitsCall& call) {
  Problem problem = describe_options(call, pass_of(call));
  require(call.state.has_value(), "state");
  problem.derivative = checked_enum("derivative", call.derivative, Derivative::kWeightPerRow);
  problem.accumulate = call.accumulate != 0;
  Describer describer(given(call.input, "input"), call.settings->dim);
  describe_logits(*call.input, describer, problem);
  problem.has_normalizer = call.normalizer.has_value();
  if (call.normalizer) problem.normalizer = describer.number(*call.normalizer, "normalizer");
  if (call.loss) describe_loss(*call.loss, describer, problem);
  if (call.output) describe_output(*call.output, describer, problem);
  describe_arrays(call, describer, problem);

  const bool gives_log_probs = problem.extras.gives_log_probs;
  const bool is_labelled_slice = problem.has_labels() && call.slice_records;
  require(gives_log_probs ? is_labelled_slice : !call.temperature, "slice_records");
  require(!problem.is_divergence() || !(problem.has_labels() || problem.is_slice()), "target");
  const bool may_scale_rows = problem.logits.dtype == DType::kFloat16 && call.output &&
                              problem.derivative == Derivative::kLogits && !gives_log_probs &&
                              !problem.is_divergence();
  require(may_scale_rows || !call.row_scales, "row_scales");
  return problem;
}

// Python has broadcast the operands and the weight to one shape.
Problem describe(const PointwiseCall& call) {
  const Settings& settings = given(call.settings);
  Problem problem;
  problem.function = settings.function;
  problem.reduction = settings.reduction;
  problem.pass = pass_of(call);
  require(problem.is_pointwise(), "settings");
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
  return problem;
}

// The value of kLogsumexp is a pass of kLoss. Every other result is an output of kGradient.
Problem describe(const SoftmaxCall& call) {
  const Settings& settings = given(call.settings);
  Problem problem;
  problem.function = settings.function;
  problem.pass = call.loss ? Pass::kLoss : Pass::kGradient;
  require(problem.function >= Function::kLogsumexp && problem.function < Function::kBinary,
          "settings");
  Describer describer(given(call.input, "input"), settings.dim);
  describe_logits(*call.input, describer, problem);
  const bool is_logsumexp = problem.function == Function::kLogsumexp;
  require(call.loss ? is_logsumexp : call.output.has_value(), "output");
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
  return problem;
}

}  // namespace xent::binding
