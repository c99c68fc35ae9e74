// The one argument of every kernel.
#pragma once

#include "core/guess.h"
#include "core/label.h"
#include "core/problem.h"
#include "cuda/plan.h"

namespace xent::cuda {

// Pinned host memory, to which a kernel writes the first label out of range that it finds.
struct BadLabelSlot {
  BadLabel report;
  int full;
};

// How a kernel tells the host of a label out of range, without either waiting for the other.
struct BadLabelChannel {
  int* claimed = nullptr;  // in device memory; only the first thread to set it writes the slot
  BadLabelSlot* slot = nullptr;
};

struct Job {
  BadLabelChannel bad_label;
  GuessSlot* guess;
  // Counts the clusters that have finished, so that the last can reduce the loss. If it is null,
  // another launch does that.
  unsigned* arrivals;
  Plan plan;
  Problem problem;
};

}  // namespace xent::cuda
