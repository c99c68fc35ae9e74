// The problems of several ids in a row, of its rest, and of its top k.
#include <cstdint>

#include "binding/describe.h"
#include "binding/describe_loss.h"
#include "core/top_k.h"

namespace xent::binding {
namespace {

Describer describer_of(const LossCall& call) {
  return {given(call.input, "input"), given(call.settings).dim};
}

// The layout is complete only once `describer` has seen every tensor.
Problem describe_rows(const LossCall& call, Pass pass, Describer& describer,
                      const MaybeTensor& output = {}) {
  Problem loss = describe_options(call, pass);
  describe_logits(*call.input, describer, loss);
  if (output) loss.output = describer.per_class(*output, "output", &Offsets::output, true);
  describe_arrays(call, describer, loss);
  require_plain_labels(call, loss);
  return loss;
}

int64_t last_size(const MaybeTensor& tensor, const char* name) {
  require(tensor && tensor->dim() > 0, name);
  return tensor->size(tensor->dim() - 1);
}

// Returns an array of the accumulator type, with `count` values for each row.
void* describe_values(const MaybeTensor& tensor, const char* name, int64_t count,
                      const Problem& loss, const Describer& describer, bool written = true) {
  return describer.data(tensor, name, accumulator_of(loss.logits.dtype), loss.rows * count,
                        written);
}

}  // namespace

IdsProblem describe(const IdsCall& call) {
  IdsProblem problem;
  problem.step = checked_enum("step", call.step, IdStep::kEntries);
  problem.ids_are_sorted = call.ids_are_sorted != 0;
  const bool writes_entries = problem.step == IdStep::kEntries;
  Describer describer = describer_of(call);
  const Problem& loss = problem.loss =
      describe_rows(call, writes_entries ? Pass::kGradient : Pass::kLoss, describer);
  const int64_t count = problem.count = last_size(call.ids, "ids");
  require(problem.step == IdStep::kChooseLabels || call.id_logits, "id_logits");
  require(problem.step < IdStep::kLogProbs || (call.slice_records && call.id_values), "id_values");
  require(!writes_entries || loss.extras.entries.count == count, "entry_classes");
  problem.ids = describer.typed<const int64_t>(call.ids, "ids", loss.rows * count);
  problem.id_logits =
      describe_values(call.id_logits, "id_logits", count, loss, describer, !writes_entries);
  problem.id_values =
      describe_values(call.id_values, "id_values", count, loss, describer, !writes_entries);
  return problem;
}

IdSoftmaxProblem describe(const IdSoftmaxCall& call) {
  IdSoftmaxProblem problem;
  problem.step = checked_enum("step", call.step, IdSoftmaxStep::kRestForGradient);
  const bool is_forward = problem.step == IdSoftmaxStep::kLogProbs;
  Describer describer = describer_of(call);
  const Problem& loss = problem.loss =
      describe_rows(call, is_forward ? Pass::kLoss : Pass::kGradient, describer, call.output);
  const auto values = [&](const MaybeTensor& tensor, const char* name, int64_t count,
                          bool written = true) {
    return describe_values(tensor, name, count, loss, describer, written);
  };
  if (problem.step == IdSoftmaxStep::kRestForGradient) {
    require(call.slice_records && call.records_for_gradient, "records_for_gradient");
    problem.records_for_gradient =
        values(call.records_for_gradient, "records_for_gradient", kSliceRecordValues);
    return problem;
  }

  problem.ids = describe_sorted_ids(given(call.ids, "ids"), "ids", loss.rows, describer);
  const int64_t count = problem.ids.count, columns = last_size(call.values, "values");
  require(call.targets >= 0 && call.targets <= count && columns >= call.targets &&
              columns <= call.targets + (call.slice_records ? 1 : 0),
          "values");
  require(is_forward || loss.extras.entries.count == count, "entry_classes");
  problem.targets = static_cast<int32_t>(call.targets);
  problem.columns = static_cast<int32_t>(columns);
  problem.order = describer.typed<const int64_t>(call.order, "order", loss.rows * count);
  problem.id_logits = values(given(call.id_logits, "id_logits"), "id_logits", count, false);
  problem.values = values(call.values, "values", columns, is_forward);
  problem.rest_upstream = values(call.rest_upstream, "rest_upstream", 1);
  problem.rest_entropy_upstream = values(call.rest_entropy_upstream, "rest_entropy_upstream", 1);
  problem.temperature_gradient = values(call.temperature_gradient, "temperature_gradient", 1);
  return problem;
}

SegmentProblem describe(const SegmentCall& call) {
  SegmentProblem problem;
  Describer describer = describer_of(call);
  const Problem& loss = problem.loss = describe_rows(call, Pass::kLoss, describer);
  require((loss.logits.class_stride == 1 || loss.rows == 0) && call.slice_records, "input");
  const int64_t values = int64_t{problem.segments()} * segment_values(loss.extras.keeps_stats);
  problem.partials =
      describe_values(given(call.partials, "partials"), "partials", values, loss, describer);
  problem.has_partials = call.has_partials != 0;
  if (call.left_out) {
    problem.left_out = describe_sorted_ids(*call.left_out, "left_out", loss.rows, describer);
    return problem;
  }

  const int64_t k = last_size(call.top_indices, "top_indices");
  require(k > 0 && k <= kLargestK && k <= loss.classes && !loss.extras.keeps_stats, "top_indices");
  problem.k = static_cast<int32_t>(k);
  problem.top_indices = describer.typed<int64_t>(call.top_indices, "top_indices", loss.rows * k);
  problem.top_logits =
      describe_values(given(call.top_logits, "top_logits"), "top_logits", k, loss, describer);
  return problem;
}

}  // namespace xent::binding
