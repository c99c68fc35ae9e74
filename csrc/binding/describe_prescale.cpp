#include "binding/describe.h"
#include "binding/describer.h"

namespace xent::binding {

PrescaleProblem describe_prescale(const Settings& settings, const Call& call) {
  const Tensor& output = given(call.output, "output");
  require(output.dim() == 2, "output");
  const Describer describer(output);
  PrescaleProblem problem;
  problem.tokens = output.size(0);
  problem.positions = output.size(1);
  problem.sharing = call.sharing;
  problem.ceiling = call.ceiling;
  problem.label_share = call.label_share;
  problem.ignore_index = settings.ignore_index;

  const int64_t rows = describer.rows();
  const Tensor& upstream = given(call.upstream, "upstream");
  problem.scales_each_row = upstream.dim() > 0;
  problem.upstream = problem.scales_each_row
                         ? Number{describer.flat(upstream, "upstream", rows, false)}
                         : describer.number(upstream, "upstream");
  require(is_floating(problem.upstream.array.dtype), "upstream");
  problem.temperatures = describer.typed<const float>(call.temperature, "temperature", rows);
  problem.mean_factor = describer.typed<const double>(call.state, "state", 1);
  problem.labels = describer.typed<const int64_t>(call.target, "target", rows);
  problem.masses = describer.typed<const double>(call.masses, "masses", rows);
  problem.losses = describer.typed<const float>(call.loss, "loss", rows);
  problem.other_bounds = describer.typed<const double>(call.other_bounds, "other_bounds", rows);
  if (call.input_sizes) {
    problem.all_tokens = call.input_sizes->numel();
    problem.input_sizes = describer.flat(*call.input_sizes, "input_sizes", 0, false);
    require(is_floating(problem.input_sizes.dtype), "input_sizes");
  }

  require(call.factors && call.row_scales && call.input_factors, "factors");
  problem.upstreams = describer.typed<double>(output, "output", rows);
  problem.factors = describer.typed<double>(call.factors, "factors", problem.tokens + 1);
  problem.inverses = describer.typed<float>(call.row_scales, "row_scales", problem.tokens + 1);
  problem.input_factors =
      describer.typed<float>(call.input_factors, "input_factors", problem.tokens);
  return problem;
}

}  // namespace xent::binding
