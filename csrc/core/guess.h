// The guess: forward cannot know the loss's upstream gradient, so it writes the gradient for the
// last value that a backward pass saw. If the guess is wrong, backward writes the gradient again.
// So a guess changes the time that backward takes, and never its result.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/problem.h"

namespace xent {

// A function, since NVRTC has no NaN that is a constant expression.
XENT_INLINE double no_guess() { return NAN; }

// Compares the bits to tell 0 from −0, and the values so that a NaN never matches `no_guess`.
XENT_INLINE bool is_right_guess(double guess, double upstream) {
  return guess == upstream && bit_cast<uint64_t>(guess) == bit_cast<uint64_t>(upstream);
}

// The last upstream value of similar calls. Streams and threads share a slot without a lock on the
// GPU, which is safe since a torn read is only a wrong guess.
struct GuessSlot {
  double last_seen = 1;
  int32_t changes_in_a_row = 0;

  // Whether guessing is worth it. One change is usual with a loss scaler, but after two in a row
  // the value will probably keep changing.
  XENT_INLINE bool steady() const { return changes_in_a_row < 2; }

  XENT_INLINE void observe(double upstream) {
    if (is_right_guess(last_seen, upstream)) {
      changes_in_a_row = 0;
    } else if (steady()) {
      ++changes_in_a_row;
    }
    last_seen = upstream;
  }
};

// A prime, since class counts tend to be multiples of a power of two.
constexpr int kGuessSlots = 251;

XENT_INLINE int guess_slot_of(const Problem& problem) {
  const int64_t key = int64_t{problem.classes} * 8 + static_cast<int>(problem.logits.dtype) +
                      (problem.is_divergence() ? 4 : 0);  // it is often weighed against a loss
  return static_cast<int>(key % kGuessSlots);
}

}  // namespace xent
