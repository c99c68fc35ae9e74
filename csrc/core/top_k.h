// Finds a row's k largest logits. They lie in the k segments with the largest maxima, so it reads
// only those.
//
// A `Group` has `size()`, `rank()`, the barriers `sync()` and `any(condition)`, and
// `increment(counter)`, which is atomic and returns the old value.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/segments.h"

namespace xent {

constexpr int kLargestK = 1024;

// A logit and its class, or a segment's largest logit and its number. No two are equal, so no
// result depends on the order in which threads find them.
template <class Acc>
struct Candidate {
  Acc logit;
  int32_t index;

  // A NaN ranks as −inf.
  static XENT_INLINE Candidate of(Acc logit, int32_t index) {
    return {logit > -INFINITY ? logit : -INFINITY, index};
  }
  static XENT_INLINE Candidate none() { return {-INFINITY, INT32_MAX}; }

  XENT_INLINE bool beats(const Candidate& other) const {
    return (logit > other.logit) | ((logit == other.logit) & (index < other.index));
  }
};

// The last of a row's top k, once they are stored. It beats exactly the classes of the rest.
template <class Acc>
XENT_INLINE Candidate<Acc> last_of_top(const SegmentProblem& problem, int64_t position) {
  const int64_t at = (position + 1) * problem.k - 1;
  return Candidate<Acc>::of(static_cast<const Acc*>(problem.top_logits)[at],
                            static_cast<int32_t>(problem.top_indices[at]));
}

// The segments to sum again without the top k are those of the k classes, or all if they are fewer.
XENT_INLINE int32_t segments_to_repeat(const SegmentProblem& problem) {
  return problem.k < problem.segments() ? problem.k : problem.segments();
}

XENT_INLINE int32_t segment_to_repeat(const SegmentProblem& problem, int64_t position, int32_t i) {
  if (problem.k >= problem.segments()) return i;
  return static_cast<int32_t>(problem.top_indices[position * problem.k + i]) / kSegmentClasses;
}

// The memory that a group shares.
template <class Acc>
struct Selection {
  static constexpr int kLargestGroup = 128;
  static constexpr int kLoadsInFlight = 8;
  // Candidates are sorted once they pass this count. Each thread may then have added a few more.
  static constexpr int kMostUnsorted = kLargestK * 3 / 2;

  Candidate<Acc> candidates[kMostUnsorted + kLargestGroup * kLoadsInFlight];
  int32_t segments[kLargestK];
  int32_t count;
};

template <class Acc, class Group>
class TopK {
 public:
  XENT_INLINE TopK(const SegmentProblem& problem, Selection<Acc>& shared, const Group& group)
      : problem_(problem), shared_(shared), group_(group) {}

  // T is the type of the logits.
  template <class T>
  XENT_INLINE void select(int64_t row) {
    const Offsets offsets = problem_.loss.layout.locate(row);
    const T* logits = problem_.loss.logits.as<T>() + offsets.logits;
    bar_ = Candidate<Acc>::none();
    keep_best_of(problem_.segments(), [&](int32_t segment) XENT_INLINE_LAMBDA {
      return Candidate<Acc>{*problem_.partial<Acc>(offsets.position, segment), segment};
    });

    const int32_t segments = segments_to_repeat(problem_);
    for (int i = group_.rank(); i < segments; i += group_.size()) {
      shared_.segments[i] = shared_.candidates[i].index;
    }
    // Each of k segments has a class that is at least as good as the last one's max, at its end.
    if (segments == problem_.k) bar_.index = (bar_.index + 1) * kSegmentClasses - 1;
    keep_best_of(segments * kSegmentClasses, [&](uint32_t i) XENT_INLINE_LAMBDA {
      const int32_t index = shared_.segments[i / kSegmentClasses] * kSegmentClasses +
                            static_cast<int32_t>(i % kSegmentClasses);
      return index < problem_.loss.classes ? Candidate<Acc>::of(read<Acc>(logits, index), index)
                                           : Candidate<Acc>::none();
    });

    for (int i = group_.rank(); i < problem_.k; i += group_.size()) {
      const int64_t at = offsets.position * problem_.k + i;
      const int32_t index = shared_.candidates[i].index;
      problem_.top_indices[at] = index;
      static_cast<Acc*>(problem_.top_logits)[at] = read<Acc>(logits, index);  // with any NaN
    }
  }

 private:
  static constexpr int kLoadsInFlight = Selection<Acc>::kLoadsInFlight;
  static constexpr int kMostUnsorted = Selection<Acc>::kMostUnsorted;

  // Leaves the best k of `total` candidates in order, of those that the bar does not beat.
  template <class CandidateAt>
  XENT_INLINE void keep_best_of(int32_t total, const CandidateAt& candidate_at) {
    if (group_.rank() == 0) shared_.count = 0;
    group_.sync();
    const int most = 2 * problem_.k < kMostUnsorted ? 2 * problem_.k : kMostUnsorted;
    for (int32_t first = 0; first < total; first += kLoadsInFlight * group_.size()) {
      Candidate<Acc> own[kLoadsInFlight];
      XENT_UNROLL
      for (int load = 0; load < kLoadsInFlight; ++load) {
        const int32_t i = first + load * group_.size() + group_.rank();
        own[load] = i < total ? candidate_at(i) : Candidate<Acc>::none();
      }
      bool is_full = false;
      XENT_UNROLL
      for (const Candidate<Acc>& candidate : own) {
        if (bar_.beats(candidate) || candidate.index == INT32_MAX) continue;
        const int32_t slot = group_.increment(shared_.count);
        shared_.candidates[slot] = candidate;
        is_full |= slot >= most;
      }
      const bool is_last = first + kLoadsInFlight * group_.size() >= total;
      if (group_.any(is_full || is_last)) sort_and_raise_bar();
    }
  }

  XENT_INLINE void sort_and_raise_bar() {
    const int count = shared_.count;
    // A bitonic sort whose comparisons all point the same way, so that it needs no padding.
    for (int run = 1; run < count; run *= 2) {
      order_pairs(count, run, 2 * run - 1);
      for (int gap = run / 2; gap > 0; gap /= 2) order_pairs(count, gap, gap);
    }
    if (count >= problem_.k) bar_ = shared_.candidates[problem_.k - 1];
    group_.sync();
    if (group_.rank() == 0 && count > problem_.k) shared_.count = problem_.k;
    group_.sync();
  }

  // Orders each candidate whose place lacks `bit` with the one whose place differs in `flipped`.
  XENT_INLINE void order_pairs(int count, int bit, int flipped) {
    for (int pair = group_.rank();; pair += group_.size()) {
      const int low = pair + (pair & -bit);
      if (low >= count) break;
      if ((low ^ flipped) >= count) continue;
      const Candidate<Acc> first = shared_.candidates[low];
      const Candidate<Acc> second = shared_.candidates[low ^ flipped];
      const bool swaps = second.beats(first);  // which a CPU cannot predict, so it does not branch
      shared_.candidates[swaps ? low ^ flipped : low] = first;
      shared_.candidates[swaps ? low : low ^ flipped] = second;
    }
    group_.sync();
  }

  const SegmentProblem& problem_;
  Selection<Acc>& shared_;
  const Group& group_;
  Candidate<Acc> bar_{};  // the kth best so far
};

}  // namespace xent
