// What follows from the planner's choices: whether a kernel can take a problem, and where its
// threads and its shared memory go. Nothing here is a matter of tuning.
#pragma once

#include <cstdint>

#include "cuda/plan.h"

namespace xent::cuda {

// Completes a plan whose kernel, threads, lanes, cluster, columns and (if tiled) tile_rows are
// chosen. Returns false where the problem or the device does not allow them.
bool lay_out(Plan& plan, const Problem& problem, const Device& device);

// The whole plan of a pointwise problem, which leaves nothing to choose.
Plan lay_out_points(const Problem& problem);

// Of the logits and any dense target together.
int64_t bytes_per_class(const Problem& problem);

// Whether each row of each array is a number of aligned packs.
bool has_whole_packs(const Problem& problem);

// The elements in one of `kBriefUnits`.
int brief_unit(const Problem& problem);

int elements_in_held_packs(const Problem& problem);

// The shared memory that one block takes from its multiprocessor.
int footprint(const Plan& plan);

}  // namespace xent::cuda
