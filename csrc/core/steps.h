// The steps of a call that happen once, before and after the walk over its rows.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/guess.h"
#include "core/problem.h"

namespace xent {

XENT_INLINE bool has_zero_normalizer(const Problem& problem) {
  return XENT_SELDOM(problem.has_normalizer) && problem.normalizer.at(0) == 0;
}

// `kept_weight` is Σ weight[label] over the kept rows; only `mean_needs_labels()` reads it.
XENT_INLINE double reduction_factor(const Problem& problem, double kept_weight) {
  const double rows = problem.all_classes > 0 ? static_cast<double>(problem.rows) : NAN;
  // torch gives NaN here: it divides the label's term apart from the smoothing's, and that is 0/0.
  const double weight = kept_weight == 0 && problem.smoothing > 0 ? NAN : kept_weight;
  double denominator = problem.has_labels() ? weight : rows;
  if (XENT_SELDOM(problem.has_normalizer)) {
    const double normalizer = problem.normalizer.at(0);
    denominator = normalizer == 0 ? INFINITY : normalizer;
  }
  return 1 / (problem.reduction == Reduction::kMean ? denominator : 1);
}

// Runs before a walk that computes the loss and may write the gradient.
XENT_INLINE State begin_forward(const Problem& problem, double kept_weight, GuessSlot slot) {
  const bool guesses = problem.pass == Pass::kLossAndGuess;
  const bool writes = problem.output.data != nullptr && (!guesses || slot.steady());
  const double factor = reduction_factor(problem, kept_weight);
  const double upstream = XENT_SELDOM(!guesses) ? problem.upstream.at(0) : slot.last_seen;
  return {factor, guesses && writes ? upstream : no_guess(), upstream * factor, writes};
}

// Runs before the walk of kGradientUnlessGuessed. It clears the guess, since a CUDA graph may
// replay this step after the output has been overwritten.
XENT_INLINE State check_guess(double factor, double guess, double upstream) {
  return {factor, no_guess(), upstream * factor, !is_right_guess(guess, upstream)};
}

// Whether a walk writes the output, and with what scale.
template <class Acc>
struct Output {
  bool wanted = false;
  // What a row's gradient is multiplied by before it is rounded, unless each row has its own.
  Acc scale = 0;

  static XENT_INLINE Output of(const State& state) {
    return {state.writes_output, static_cast<Acc>(state.scale)};
  }

  static XENT_INLINE Output of(const Problem& problem) {
    if (problem.pass == Pass::kLoss) return {};
    if (problem.pass != Pass::kGradient) return of(*problem.state);
    if (problem.reduction == Reduction::kNone) return {true};
    const double factor = problem.reduction == Reduction::kMean ? problem.state->factor : 1;
    return {true, static_cast<Acc>(problem.upstream.at(0) * factor)};
  }

  // True in a backward pass after a right guess.
  XENT_INLINE bool leaves_nothing_to_do(const Problem& problem) const {
    return !problem.computes_loss() && !wanted;
  }
};

XENT_INLINE bool scales_each_row(const Problem& problem) {
  return problem.pass == Pass::kGradient && problem.reduction == Reduction::kNone;
}

template <class Acc>
XENT_INLINE Acc scale_of_row(const Problem& problem, const Offsets& row) {
  return static_cast<Acc>(problem.upstream.at(row.upstream));
}

XENT_INLINE void write_reduced_loss(const Problem& problem, double loss, double factor) {
  write(problem.loss, 0, has_zero_normalizer(problem) ? NAN : loss * factor);
}

// Runs after a walk that sums the loss. The other passes have found the factor beforehand, but
// kLoss counts the labels as it walks.
XENT_INLINE void end_forward(const Problem& problem, double loss, double kept_weight) {
  if (problem.pass == Pass::kLoss) problem.state->factor = reduction_factor(problem, kept_weight);
  write_reduced_loss(problem, loss, problem.state->factor);
}

}  // namespace xent
