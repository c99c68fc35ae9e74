// The parts of a Problem that several kinds of call describe alike.
#pragma once

#include "binding/describer.h"
#include "core/sorted_ids.h"

namespace xent::binding {

void describe_logits(const Tensor& input, Describer& describer, Problem& problem);
void describe_upstream(const Tensor& upstream, Describer& describer, Problem& problem);
void describe_state(const Tensor& tensor, const Describer& describer, Problem& problem);

// Returns a problem that has only the call's pass and options.
Problem describe_options(const LossCall& call, Pass pass);

// Describes what a cross-entropy or a divergence has beside its logits and its results.
void describe_arrays(const LossCall& call, Describer& describer, Problem& problem);

void require_plain_labels(const LossCall& call, const Problem& loss);

SortedIds describe_sorted_ids(const Tensor& ids, const char* name, int64_t rows,
                              const Describer& describer);

}  // namespace xent::binding
