// What any part of a row reduces to. Two records merge by rebasing both to the larger max and
// adding, which serves SIMD lanes, warps, the blocks of a cluster and slices of the classes alike.
#pragma once

#include <type_traits>

#include "core/arithmetic.h"
#include "core/profile.h"

namespace xent {

// The largest logit, and the first class that has it.
template <class V>
struct Leader {
  using Whole = typename Math<V>::Whole;

  V logit;
  // A normal number whose bits count down as the classes go up, so that it travels like any sum.
  V precedence;

  static XENT_INLINE Leader of(V logit, Whole index) {
    return {logit, Math<V>::with_bits(first() - index)};
  }
  static XENT_INLINE Leader none() { return of(splat<V>(-INFINITY), Whole{}); }
  XENT_INLINE Whole index() const { return first() - Math<V>::bits_of(precedence); }

  XENT_INLINE void meet_later(const Leader& other) {
    precedence = other.logit > logit ? other.precedence : precedence;
    logit = Math<V>::max(other.logit, logit);
  }

  XENT_INLINE void merge(const Leader& other) {
    precedence = other.logit == logit ? Math<V>::max(other.precedence, precedence) : precedence;
    meet_later(other);
  }

  template <class Group>
  XENT_INLINE void merge_across(const Group& group) {
    const V own = logit;
    logit = group.max(own);
    precedence = group.max(own == logit ? precedence : V{});
  }

 private:
  static XENT_INLINE Whole first() { return Math<V>::bits_of(splat<V>(FLT_MAX)); }
};

template <class V>
struct StatsRecord {
  V moment;  // Σ term·(v − max), without the label's
  Leader<V> leader;
};

struct NoStats {};

// A term is exp(rate·(v − max)). A confident row's terms add up to 1 and a tiny rest, which one
// float cannot hold. So the terms that may be that 1 stay out of `rest`: the label's, and where
// there may be no label, or the entropy is wanted, every term equal to 1.
template <Profile kProfile, class V>
struct Record : std::conditional_t<may_keep_stats(kProfile), StatsRecord<V>, NoStats> {
  static constexpr bool kHasStats = may_keep_stats(kProfile);
  static constexpr bool kUsesMax = kProfile != Profile::kSoftmaxBackward;
  static constexpr bool kCountsPeaks =
      kProfile >= Profile::kDense || kProfile == Profile::kSoftmax || kHasStats;

  V max;
  V rest;
  V peaks;  // how many terms were 1
  V mass;   // Σ q, without the label's one-hot share
  V dot;    // Σ q·(v − max), likewise

  // The max starts finite, so that a run of −inf logits gives zeros and not inf − inf.
  static XENT_INLINE Record empty() {
    Record record{};
    record.max = lowest<V>();
    if constexpr (kHasStats) record.leader = Leader<V>::none();
    return record;
  }

  // Calls `visit` with the sums that this profile keeps.
  template <class Visit>
  XENT_INLINE void with_sums(const Visit& visit) {
    if constexpr (kHasStats && spreads_mass(kProfile)) {
      visit(rest, peaks, mass, dot, this->moment);
    } else if constexpr (kHasStats) {
      visit(rest, peaks, this->moment);
    } else if constexpr (kCountsPeaks && spreads_mass(kProfile)) {
      visit(rest, peaks, mass, dot);
    } else if constexpr (kCountsPeaks) {
      visit(rest, peaks);
    } else if constexpr (spreads_mass(kProfile)) {
      visit(rest, mass, dot);
    } else {
      visit(rest);
    }
  }

  template <class Visit>
  XENT_INLINE void with_all_but_max(const Visit& visit) {
    with_sums([&](auto&... sums) XENT_INLINE_LAMBDA {
      if constexpr (kHasStats) {
        visit(sums..., this->leader.logit, this->leader.precedence);
      } else {
        visit(sums...);
      }
    });
  }

  template <class Visit>
  XENT_INLINE void with_fields(const Visit& visit) {
    with_all_but_max([&](auto&... others) XENT_INLINE_LAMBDA { visit(max, others...); });
  }

  XENT_INLINE void rebase(V new_max, V rate) {
    if constexpr (!kUsesMax) return;
    const V shift = max - new_max;
    if constexpr (kCountsPeaks) {
      rest = shift < 0 ? rest + peaks : rest;
      peaks = shift < 0 ? V{} : peaks;
    }
    const V factor = Math<V>::exp(shift, rate);
    rest *= factor;
    if constexpr (spreads_mass(kProfile)) dot = add_term(dot, mass, shift);
    if constexpr (kHasStats) this->moment = add_term(this->moment * factor, rest, shift);
    max = new_max;
  }

  XENT_INLINE void make_room_for(V value, V rate) { rebase(Math<V>::max(value, max), rate); }

  XENT_INLINE void merge(Record other, V rate) {
    make_room_for(other.max, rate);
    other.rebase(max, rate);
    add_sums(other);
  }

  // Of a record with the same max.
  XENT_INLINE void add_sums(const Record& other) {
    rest += other.rest;
    peaks += other.peaks;
    mass += other.mass;
    dot += other.dot;
    if constexpr (kHasStats) {
      this->moment += other.moment;
      this->leader.merge(other.leader);
    }
  }

  // Merges with a whole group, which gives `max(v)` and sums `sum(v...)` in place over its members.
  template <class Group>
  XENT_INLINE void merge_across(const Group& group, V rate) {
    if constexpr (kUsesMax) rebase(group.max(max), rate);
    add_sums_across(group);
  }

  template <class Group>
  XENT_INLINE void add_sums_across(const Group& group) {
    with_sums([&](auto&... sums) XENT_INLINE_LAMBDA { group.sum(sums...); });
    if constexpr (kHasStats) this->leader.merge_across(group);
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
    record.with_all_but_max(visit);
  }

  template <class Group>
  XENT_INLINE void merge_across(const Group& group) {
    record.add_sums_across(group);
  }
};

}  // namespace xent
