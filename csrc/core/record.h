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

  template <class Visit>
  XENT_INLINE void with_fields(const Visit& visit) {
    with_sums([&](auto&... sums) XENT_INLINE_LAMBDA { visit(max, sums...); });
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
    add_sums(other);
  }

  // Of a record with the same max.
  XENT_INLINE void add_sums(const Record& other) {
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

// A merge in two rounds, for a row that is at hand whole: first the max, then the sums under it.
// It rebases nothing, so each term is final and the gradient can use it again.
template <class V>
struct MaxAlone {
  V max;

  static XENT_INLINE MaxAlone empty() { return {lowest<V>()}; }
  XENT_INLINE void merge(const MaxAlone& other) { max = Math<V>::max(other.max, max); }

  template <class Visit>
  XENT_INLINE void with_fields(const Visit& visit) {
    visit(max);
  }

  template <class Group>
  XENT_INLINE void merge_across(const Group& group) {
    max = group.max(max);
  }
};

template <class RowRecord>
struct SumsAlone {
  RowRecord record;

  static XENT_INLINE SumsAlone empty() { return {RowRecord::empty()}; }
  XENT_INLINE void merge(const SumsAlone& other) { record.add_sums(other.record); }

  template <class Visit>
  XENT_INLINE void with_fields(const Visit& visit) {
    record.with_sums(visit);
  }

  template <class Group>
  XENT_INLINE void merge_across(const Group& group) {
    with_fields([&](auto&... sums) XENT_INLINE_LAMBDA { group.sum(sums...); });
  }
};

}  // namespace xent
