// Finds a row's k largest logits. They lie in the k segments with the largest maxima, so it reads
// only those.
//
// A `Group` has `size()`, `rank()`, the barriers `sync()` and `any(condition)`,
// `prefetch(elements, count)`, and `increment(counter)`, which is atomic and returns the old value.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/segments.h"

namespace xent {

constexpr int kLargestK = 1024;

// A logit and its class, or a segment's largest logit and its number. No two are equal, so no
// result depends on the order in which threads find them.
template <class Acc>
struct alignas(2 * sizeof(Acc)) Candidate {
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
  static constexpr int kRun = 8;  // the candidates that a thread loads at a time
  // Candidates are sorted once they pass this count. Each thread may then have added a few more.
  static constexpr int kMostUnsorted = kLargestK * 3 / 2;

  Candidate<Acc> candidates[kMostUnsorted + kLargestGroup * kRun];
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
  XENT_INLINE void select(const Offsets& offsets) {
    const T* logits = problem_.loss.logits.as<T>() + offsets.logits;
    const auto segment_at = [&](int32_t segment) XENT_INLINE_LAMBDA {
      if (segment >= problem_.segments()) return Candidate<Acc>::none();
      return Candidate<Acc>{*problem_.partial<Acc>(offsets.position, segment), segment};
    };
    set_first_bar(segment_at);
    keep_best_of(ceil_div(problem_.segments(), kRun), [&](uint32_t run, int i) XENT_INLINE_LAMBDA {
      return segment_at(static_cast<int32_t>(run) * kRun + i);
    });

    const int32_t segments = segments_to_repeat(problem_);
    for (int i = group_.rank(); i < segments; i += group_.size()) {
      shared_.segments[i] = shared_.candidates[i].index;
      const int32_t first = shared_.segments[i] * kSegmentClasses;
      const int32_t left = problem_.loss.classes - first;
      group_.prefetch(logits + first, left < kSegmentClasses ? left : kSegmentClasses);
    }
    // Each of k segments has a class that is at least as good as the last one's max, at its end.
    if (segments == problem_.k) bar_.index = (bar_.index + 1) * kSegmentClasses - 1;
    constexpr int kRuns = kSegmentClasses / kRun;
    keep_best_of(segments * kRuns, [&](uint32_t run, int i) XENT_INLINE_LAMBDA {
      const int32_t index = shared_.segments[run / kRuns] * kSegmentClasses +
                            static_cast<int32_t>(run % kRuns) * kRun + i;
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
  static constexpr int kRun = Selection<Acc>::kRun;
  static constexpr int kMostUnsorted = Selection<Acc>::kMostUnsorted;

  XENT_INLINE int most_unsorted() const {
    return 2 * problem_.k < kMostUnsorted ? 2 * problem_.k : kMostUnsorted;
  }

  // Sorting every segment would take longer than all the rest. So the segments are dealt into 2k
  // sets, and the kth best of the sets' winners is a bar that about 1.4k segments pass.
  template <class SegmentAt>
  XENT_INLINE void set_first_bar(const SegmentAt& segment_at) {
    bar_ = Candidate<Acc>::none();
    const int sets = most_unsorted() > group_.size() / 2 ? most_unsorted() : group_.size() / 2;
    if (problem_.segments() <= 2 * sets) return;
    group_.sync();  // the last row's candidates have been read
    for (int set = group_.rank(); set < sets; set += group_.size()) {
      Candidate<Acc> best = Candidate<Acc>::none();
      for (int32_t segment = set; segment < problem_.segments(); segment += sets) {
        const Candidate<Acc> candidate = segment_at(segment);
        best = candidate.beats(best) ? candidate : best;
      }
      shared_.candidates[set] = best;
    }
    if (group_.rank() == 0) shared_.count = sets;
    group_.sync();
    sort_and_raise_bar();
  }

  // Leaves the best k candidates in order, of those that the bar does not beat. They come in runs.
  template <class CandidateAt>
  XENT_INLINE void keep_best_of(int32_t runs, const CandidateAt& candidate_at) {
    if (group_.rank() == 0) shared_.count = 0;
    group_.sync();
    for (int32_t first = 0; first < runs; first += group_.size()) {
      const int32_t run = first + group_.rank();
      bool is_full = false;
      if (run < runs) {
        Candidate<Acc> own[kRun];
        XENT_UNROLL
        for (int i = 0; i < kRun; ++i) own[i] = candidate_at(run, i);
        XENT_UNROLL
        for (const Candidate<Acc>& candidate : own) {
          if (candidate.logit >= bar_.logit) is_full |= offer(candidate);
        }
      }
      const bool is_last = first + group_.size() >= runs;
      if (group_.any(is_full || is_last)) sort_and_raise_bar();
    }
  }

  // Returns whether it is time to sort.
  XENT_INLINE bool offer(const Candidate<Acc>& candidate) {
    if (bar_.beats(candidate) || candidate.index == INT32_MAX) return false;
    const int32_t slot = group_.increment(shared_.count);
    shared_.candidates[slot] = candidate;
    return slot >= most_unsorted();
  }

  XENT_INLINE void sort_and_raise_bar() {
    const int count = shared_.count;
    count <= group_.size() ? sort_by_counting(count) : sort_bitonically(count);
    // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): the binding has checked that k > 0.
    if (count >= problem_.k) bar_ = shared_.candidates[problem_.k - 1];
    group_.sync();
    if (group_.rank() == 0 && count > problem_.k) shared_.count = problem_.k;
    group_.sync();
  }

  // Each thread counts the candidates that beat its own, which takes only two barriers.
  XENT_INLINE void sort_by_counting(int count) {
    const bool has_one = group_.rank() < count;
    Candidate<Acc> own{};
    int place = 0;
    if (has_one) {
      own = shared_.candidates[group_.rank()];
      for (int i = 0; i < count; ++i) place += shared_.candidates[i].beats(own) ? 1 : 0;
    }
    group_.sync();
    if (has_one) shared_.candidates[place] = own;
    group_.sync();
  }

  // Its comparisons all point the same way, so that it needs no padding.
  XENT_INLINE void sort_bitonically(int count) {
    for (int run = 1; run < count; run *= 2) {
      order_pairs(count, run, 2 * run - 1);
      for (int gap = run / 2; gap > 0; gap /= 2) order_pairs(count, gap, gap);
    }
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
