#include "binding/describe_loss.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/slice.h"

namespace xent::binding {
namespace {

void describe_rows(const LossCall& call, const Describer& describer, Problem& problem) {
  const auto data = [&](const MaybeTensor& tensor, const char* name, bool written, DType dtype,
                        int64_t per_row = 1) {
    return describer.data(tensor, name, dtype, problem.rows * per_row, written);
  };
  const DType wide = accumulator_of(problem.logits.dtype);
  const bool has_stats = call.argmax.has_value();
  require(has_stats == call.logsumexp.has_value() && has_stats == call.entropy.has_value(),
          "argmax");
  // A gradient's pass may leave the stats out of its sums, so it must not write them again.
  const auto result = [&](const MaybeTensor& tensor, const char* name, DType dtype) {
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
                 static_cast<int64_t*>(result(call.argmax, "argmax", DType::kInt64)),
                 describer.typed<float>(call.row_scales, "row_scales", problem.rows),
                 describer.typed<const float>(call.signed_masses, "signed_masses", problem.rows)};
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

}  // namespace

void describe_logits(const Tensor& input, Describer& describer, Problem& problem) {
  problem.rows = describer.rows();
  problem.classes = describer.classes();
  problem.all_classes = std::max(problem.all_classes, problem.classes);
  problem.logits = describer.per_class(input, "input", &Offsets::logits);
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

void require_plain_labels(const LossCall& call, const Problem& loss) {
  require(loss.target.dtype == DType::kInt64 && call.target->is_contiguous(), "target");
}

SortedIds describe_sorted_ids(const Tensor& ids, const char* name, int64_t rows,
                              const Describer& describer) {
  require(ids.dim() > 0 && ids.size(ids.dim() - 1) < kMaxClasses, name);
  const int64_t count = ids.size(ids.dim() - 1);
  return {static_cast<int32_t>(count), describer.typed<const int64_t>(ids, name, rows * count)};
}

Problem describe_options(const LossCall& call, Pass pass) {
  const Settings& settings = given(call.settings);
  Problem problem;
  problem.function = settings.function;
  problem.reduction = settings.reduction;
  problem.pass = pass;
  require(problem.function == Function::kCrossEntropy || problem.is_divergence(), "settings");
  require(call.first_class >= 0 && call.first_class <= call.all_classes &&
              call.all_classes <= kMaxClasses,
          "all_classes");
  problem.all_classes = static_cast<int32_t>(call.all_classes);
  problem.extras.first_class = static_cast<int32_t>(call.first_class);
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
  return problem;
}

void describe_arrays(const LossCall& call, Describer& describer, Problem& problem) {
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
  if (call.upstream) describe_upstream(*call.upstream, describer, problem);
  if (call.state) describe_state(*call.state, describer, problem);
  describe_rows(call, describer, problem);
  problem.layout = describer.layout();
}

}  // namespace xent::binding
