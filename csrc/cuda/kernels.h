// The kernels, as the launching code knows them.
#pragma once

#include "core/guess.h"
#include "core/problem.h"
#include "cuda/label_alarm.h"
#include "cuda/plan.h"

namespace xent::cuda {

// Every kernel's one argument.
struct Job {
  LabelAlarm alarm;
  GuessSlot* guess;
  unsigned* arrivals;  // if not null, the last cluster to arrive ends the forward pass
  Plan plan;
  Problem problem;
};

template <class T>
const void* walking_kernel(const Problem& problem, const Plan& plan);

// The small kernels around the walk.
enum class Chore : uint8_t {
  kCountLabels,  // with one block it also begins the forward pass
  kBeginForward,
  kCheckGuess,
  kEndForward,
};

const void* chore_kernel(Chore chore, const Problem& problem);

}  // namespace xent::cuda
