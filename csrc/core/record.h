// What any part of a row reduces to. Two records merge by rebasing both to the larger max and
// adding, which serves SIMD lanes, warps and the blocks of a cluster alike.
#pragma once

#include "core/arithmetic.h"
#include "core/profile.h"

namespace xent {

template <Profile kProfile, class V>
struct Record {
  V max;
  // Σ exp(z − max) is rest + peaks, where peaks counts the logits equal to max. Kept apart, the
  // tiny rest of a confident row is not lost beside the 1.
  V rest;
  V peaks;
  V mass;  // Σ q, without the label's own share
  V dot;   // Σ q·(z − max), likewise

  // The max starts finite, so that a run of −inf logits gives zeros and not inf − inf.
  static XENT_INLINE Record empty() { return {lowest<V>(), V{}, V{}, V{}, V{}}; }

  XENT_INLINE void rebase(V new_max) {
    const V shift = max - new_max;
    const V decayed = (rest + peaks) * Math<V>::exp(shift);
    rest = shift < 0 ? decayed : rest;
    peaks = shift < 0 ? V{} : peaks;
    if constexpr (spreads_mass(kProfile)) dot = add_term(dot, mass, shift);
    max = new_max;
  }

  XENT_INLINE void merge(Record other) {
    const V new_max = Math<V>::max(max, other.max);
    rebase(new_max);
    other.rebase(new_max);
    rest += other.rest;
    peaks += other.peaks;
    if constexpr (spreads_mass(kProfile)) {
      mass += other.mass;
      dot += other.dot;
    }
  }

  // Merges with a whole group, which gives `max(v)` and sums `sum(v...)` in place over its members.
  template <class Group>
  XENT_INLINE void merge_across(const Group& group) {
    rebase(group.max(max));
    if constexpr (spreads_mass(kProfile)) {
      group.sum(rest, peaks, mass, dot);
    } else {
      group.sum(rest, peaks);
    }
  }
};

}  // namespace xent
