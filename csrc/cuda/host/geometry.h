// What follows from the planner's choices: whether a kernel can take a problem, and where its
// threads and its shared memory go. Nothing here is tuned.
#pragma once

#include <cstdint>

#include "cuda/host/planner.h"

namespace xent::cuda {

// Completes a plan whose kernel, threads, lanes, cluster, columns and (if tiled) tile_rows are
// chosen. Returns false where the problem or the device does not allow them.
bool lay_out(Plan& plan, const Problem& problem, const Device& device);

// Returns the plan of a pointwise problem, for which there is nothing to choose.
Plan lay_out_points(const Problem& problem);

// The bytes of one logit, plus those of one target if the target has the logits' shape.
int64_t bytes_per_class(const Problem& problem);

// Whether every row of every array is aligned, and a whole number of packs long.
bool has_whole_packs(const Problem& problem);

// The elements in one of kRegisterSoftmax's units (see `kSoftmaxUnits`).
int softmax_unit(const Problem& problem);

int elements_in_pack_fragment(const Problem& problem);

// The shared memory that one block takes from its multiprocessor.
int footprint(const Plan& plan);

}  // namespace xent::cuda
