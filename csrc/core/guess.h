// The upstream gradient is unknown during forward, so forward writes the gradient for the last
// value seen. A guess decides only whether backward has work left, never what it computes.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/problem.h"

namespace xent {

constexpr double kNoGuess = NAN;

// The bits tell 0 from −0, and the values keep a NaN from matching kNoGuess.
XENT_INLINE bool is_right_guess(double guess, double upstream) {
  return guess == upstream && bit_cast<uint64_t>(guess) == bit_cast<uint64_t>(upstream);
}

// Calls on other streams and threads share a slot. Whatever a torn read gives is just a guess.
struct GuessSlot {
  double last_seen = 1;
  int32_t changes_in_a_row = 0;

  // One change is a loss scaler at work. Two in a row are a value that will keep changing.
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
  const int64_t key = int64_t{problem.classes} * 4 + static_cast<int>(problem.logits.dtype);
  return static_cast<int>(key % kGuessSlots);
}

}  // namespace xent
