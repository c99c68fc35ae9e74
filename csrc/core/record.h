// A record holds the max and the sums of any part of a row, as in online softmax. Two records merge
// by rebasing both to the larger max and adding. The same merge serves SIMD lanes, warps, the
// blocks of a cluster and slices of the classes.
#pragma once

#include <type_traits>

#include "core/arithmetic.h"
#include "core/element.h"

namespace xent {

// The largest logit, and the first class that has it.
template <class V>
struct ArgMax {
  using Integer = typename Math<V>::Integer;

  V logit;
  // The class, encoded in the bits of a normal float that falls as the class rises. So it can be
  // shuffled and stored like the record's sums, and a max picks the first class.
  V precedence;

  static XENT_INLINE ArgMax of(V logit, Integer index) {
    return {logit, Math<V>::with_bits(first() - index)};
  }
  static XENT_INLINE ArgMax none() { return of(splat<V>(-INFINITY), Integer{}); }
  XENT_INLINE Integer index() const { return first() - Math<V>::bits_of(precedence); }

  // Merges with later classes, which lose a tie.
  XENT_INLINE void merge_later(const ArgMax& other) {
    precedence = other.logit > logit ? other.precedence : precedence;
    logit = Math<V>::max(other.logit, logit);
  }

  XENT_INLINE void merge(const ArgMax& other) {
    precedence = other.logit == logit ? Math<V>::max(other.precedence, precedence) : precedence;
    merge_later(other);
  }

  template <class Group>
  XENT_INLINE void merge_across(const Group& group) {
    const V own = logit;
    logit = group.max(own);
    precedence = group.max(own == logit ? precedence : V{});
  }

 private:
  static XENT_INLINE Integer first() { return Math<V>::bits_of(splat<V>(FLT_MAX)); }
};

template <class V>
struct StatsRecord {
  V moment;  // Σ term·(v − max), without the label's
  ArgMax<V> argmax;
};

struct NoStats {};

// A term is exp(rate·(v − max)). The terms of a confident row add up to 1 plus a tiny rest, which
// one float cannot hold. So `rest` leaves out the term that may be that 1, which is the label's.
// Where there may be no label, or the entropy is wanted, it leaves out every term equal to 1, and
// `peaks` counts those.
template <class Loss, class V>
struct Record : std::conditional_t<Loss::kMayKeepStats, StatsRecord<V>, NoStats> {
  static constexpr bool kHasStats = Loss::kMayKeepStats;
  static constexpr bool kUsesMax = Loss::kUsesMax;
  static constexpr bool kCountsPeaks = Loss::kCountsPeaks;

  V max;
  V rest;
  V peaks;  // how many terms were 1
  V mass;   // Σ q, without the label's one-hot share
  V dot;    // Σ q·(v − max), also without it

  // The max starts finite, so that a run of −inf logits gives zeros and not inf − inf.
  static XENT_INLINE Record empty() {
    Record record{};
    record.max = lowest<V>();
    if constexpr (kHasStats) record.argmax = ArgMax<V>::none();
    return record;
  }

  // Calls `visit` with the sums that this loss keeps.
  template <class Visit>
  XENT_INLINE void with_sums(const Visit& visit) {
    if constexpr (kHasStats && Loss::kSpreadsMass) {
      visit(rest, peaks, mass, dot, this->moment);
    } else if constexpr (kHasStats) {
      visit(rest, peaks, this->moment);
    } else if constexpr (kCountsPeaks && Loss::kSpreadsMass) {
      visit(rest, peaks, mass, dot);
    } else if constexpr (kCountsPeaks) {
      visit(rest, peaks);
    } else if constexpr (Loss::kSpreadsMass) {
      visit(rest, mass, dot);
    } else {
      visit(rest);
    }
  }

  template <class Visit>
  XENT_INLINE void with_all_but_max(const Visit& visit) {
    with_sums([&](auto&... sums) XENT_INLINE_LAMBDA {
      if constexpr (kHasStats) {
        visit(sums..., this->argmax.logit, this->argmax.precedence);
      } else {
        visit(sums...);
      }
    });
  }

  template <class Visit>
  XENT_INLINE void with_fields(const Visit& visit) {
    with_all_but_max([&](auto&... others) XENT_INLINE_LAMBDA { visit(max, others...); });
  }

  // Adds a batch of terms. It is summed first, since small terms added one by one to a large sum
  // would be lost. Without `kMayPeak`, none is counted as a peak.
  template <bool kMayPeak = kCountsPeaks, int kCount>
  XENT_INLINE void add_terms(const V (&terms)[kCount]) {
    V sum = -V{};
    XENT_UNROLL
    for (const V& term : terms) {
      if constexpr (kMayPeak) {
        peaks = term == 1 ? peaks + 1 : peaks;
        sum = term == 1 ? sum : sum + term;
      } else {
        sum += term;
      }
    }
    rest += sum;
  }

  // `shifts` are v − max.
  template <int kCount>
  XENT_INLINE void add_moment(const V (&terms)[kCount], const V (&shifts)[kCount]) {
    V sum{};
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) sum = add_term(sum, terms[i], shifts[i]);
    this->moment += sum;
  }

  // `class_of(i)` must return the class of element i, in rising order.
  template <int kCount, class ClassOf>
  XENT_INLINE void add_stats(const Element<V> (&batch)[kCount], const V (&terms)[kCount],
                             const V (&shifts)[kCount], const ClassOf& class_of) {
    add_moment(terms, shifts);
    auto largest = ArgMax<V>::none();
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      largest.merge_later(ArgMax<V>::of(batch[i].logit, class_of(i)));
    }
    this->argmax.merge(largest);
  }

  // Rescales the sums to a max that is at least the present one.
  XENT_INLINE void rebase(V new_max, V rate) {
    if constexpr (!kUsesMax) return;
    const V shift = max - new_max;
    if constexpr (kCountsPeaks) {
      rest = shift < 0 ? rest + peaks : rest;
      peaks = shift < 0 ? V{} : peaks;
    }
    const V factor = Math<V>::exp(shift, rate);
    rest *= factor;
    if constexpr (Loss::kSpreadsMass) dot = add_term(dot, mass, shift);
    if constexpr (kHasStats) this->moment = add_term(this->moment * factor, rest, shift);
    max = new_max;
  }

  // Raises the max to cover `value`.
  XENT_INLINE void make_room_for(V value, V rate) { rebase(Math<V>::max(value, max), rate); }

  XENT_INLINE void merge(Record other, V rate) {
    make_room_for(other.max, rate);
    other.rebase(max, rate);
    add_sums(other);
  }

  // Adds the sums of a record that has the same max.
  XENT_INLINE void add_sums(const Record& other) {
    rest += other.rest;
    peaks += other.peaks;
    mass += other.mass;
    dot += other.dot;
    if constexpr (kHasStats) {
      this->moment += other.moment;
      this->argmax.merge(other.argmax);
    }
  }

  // Merges the records of all the members of a group, such as a warp. The group provides the
  // all-reduces `max(v)` and `sum(v...)`.
  template <class Group>
  XENT_INLINE void merge_across(const Group& group, V rate) {
    if constexpr (kUsesMax) rebase(group.max(max), rate);
    add_sums_across(group);
  }

  template <class Group>
  XENT_INLINE void add_sums_across(const Group& group) {
    with_sums([&](auto&... sums) XENT_INLINE_LAMBDA { group.sum(sums...); });
    if constexpr (kHasStats) this->argmax.merge_across(group);
  }
};

// MaxOnly and SumsOnly merge a row that is in registers in two rounds: first the max, and then the
// sums under it. Nothing is rebased, so each term is final and the gradient can use it again.
template <class V>
struct MaxOnly {
  V max;

  static XENT_INLINE MaxOnly empty() { return {lowest<V>()}; }
  XENT_INLINE void merge(const MaxOnly& other) { max = Math<V>::max(other.max, max); }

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
struct SumsOnly {
  RowRecord record;

  static XENT_INLINE SumsOnly empty() { return {RowRecord::empty()}; }
  XENT_INLINE void merge(const SumsOnly& other) { record.add_sums(other.record); }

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
