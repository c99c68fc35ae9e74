// What any part of a row reduces to. Two records merge by rebasing both to the larger max and
// adding, which serves SIMD lanes, warps and the blocks of a cluster alike.
#pragma once

#include "core/arithmetic.h"
#include "core/profile.h"

namespace xent {

// A confident row's Σ exp(z − max) is 1 and a tiny rest, which one float cannot hold. So the terms
// that may be that 1 stay out of `rest`: the label's, or without a label every term equal to 1.
template <Profile kProfile, class V>
struct Record {
  static constexpr bool kCountsPeaks = may_read_targets(kProfile);

  V max;
  V rest;
  V peaks;  // how many terms were 1
  V mass;   // Σ q, without the label's one-hot share
  V dot;    // Σ q·(z − max), likewise

  // The max starts finite, so that a run of −inf logits gives zeros and not inf − inf.
  static XENT_INLINE Record empty() { return {lowest<V>(), V{}, V{}, V{}, V{}}; }

  // Calls `visit` with the sums that this profile keeps.
  template <class Visit>
  XENT_INLINE void with_sums(const Visit& visit) {
    if constexpr (kCountsPeaks) {
      visit(rest, peaks, mass, dot);
    } else if constexpr (spreads_mass(kProfile)) {
      visit(rest, mass, dot);
    } else {
      visit(rest);
    }
  }

  XENT_INLINE void rebase(V new_max) {
    const V shift = max - new_max;
    if constexpr (kCountsPeaks) {
      rest = shift < 0 ? rest + peaks : rest;
      peaks = shift < 0 ? V{} : peaks;
    }
    rest *= Math<V>::exp(shift);
    if constexpr (spreads_mass(kProfile)) dot = add_term(dot, mass, shift);
    max = new_max;
  }

  XENT_INLINE void make_room_for(V logit) { rebase(Math<V>::max(logit, max)); }

  XENT_INLINE void merge(Record other) {
    make_room_for(other.max);
    other.rebase(max);
    rest += other.rest;
    peaks += other.peaks;
    mass += other.mass;
    dot += other.dot;
  }

  // Merges with a whole group, which gives `max(v)` and sums `sum(v...)` in place over its members.
  template <class Group>
  XENT_INLINE void merge_across(const Group& group) {
    rebase(group.max(max));
    with_sums([&](auto&... sums) XENT_INLINE_LAMBDA { group.sum(sums...); });
  }
};

}  // namespace xent
