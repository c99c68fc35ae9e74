// The FP8 backward pass's step for each row. It moves the label and the large probabilities out of
// the tail, to a list of exact entries, and finds the row's scale.
//
// A `Group` is as in rows.h. It also has `ballot(condition)`, `sync()` and `dot(left, right, n)`.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/gemm/problem.h"
#include "core/summed_row.h"

namespace xent::gemm {

// A class gets an exact entry if it has at least 1/64 of the wrong classes' probability. The cut
// doubles if too many classes qualify. It is a little below 1/64, because it is compared with the
// rounded byte.
constexpr float kExactShare = 1.0F / 72;

// Floors on the sum of the wrong classes' terms, and on a cap's slope.
constexpr float kLeastRest = 0x1p-100F;
constexpr float kLeastSlope = 0x1p-10F;

// The tensor cores truncate their sums, so the GEMM's logit may differ from a dot product by this
// fraction.
constexpr float kLargestDrift = 0x1p-14F;

// The class tiles whose exponents a thread loads together.
constexpr int kTilesAtOnce = 16;

XENT_INLINE int lowest_bit(uint32_t bits) { return count_bits(~bits & (bits - 1)); }

// A bit for each byte of a row's class tile that lies above a cut.
struct LargeBytes {
  static constexpr int kWords = 8;
  static constexpr int kParts = kTileClasses / (4 * kWords);
  uint32_t bits[kParts] = {};

  // Compares four bytes at a time. They are not negative, so they order as integers do, and adding
  // `bias` sets the top bit of each byte that is above the cut.
  XENT_INLINE void find(const uint8_t* row, int32_t tile, float cut) {
    struct alignas(16) Part {
      uint32_t words[kWords];
    };
    const uint32_t bias = (0x7f - e5m2_below(cut)) * 0x01010101U;
    XENT_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const auto bytes = read_as<Part>(row + place_of(tile, part, 0));
      XENT_UNROLL
      for (int i = 0; i < kWords; ++i)
        bits[part] |= ((bytes.words[i] + bias) >> 7 & 0x01010101U) << i;
    }
  }

  static XENT_INLINE int32_t place_of(int32_t tile, int part, int bit) {
    return tile * kTileClasses + (part * kWords + bit % kWords) * 4 + bit / kWords;
  }
};

template <class Group>
class ExactEntries : SummedRow {
 public:
  XENT_INLINE ExactEntries(const GemmProblem& problem, int64_t row, const Label<float>& label,
                           const Group& group)
      : SummedRow(problem.loss, row, label),
        problem_(problem),
        group_(group),
        row_(row),
        label_(problem.loss.extras.entries.count > 0 ? -1 : label.index),
        ids_(problem.entries.ids + row * problem.entries.slots),
        values_(problem.entries.values.as<float>() + row * problem.entries.slots),
        of_max_(row, summary.max, formula.rate()),
        rest_(Math<float>::max(whole.record.rest + whole.record.peaks, kLeastRest)),
        shared_(problem.row_offsets != nullptr ? shared_gradient() : 0) {
    const float size = Math<float>::abs(label_gradient(problem.loss, row)) +
                       Math<float>::abs(term_factor()) * rest_ + Math<float>::abs(shared_);
    scale_ = size < FLT_MIN ? 0 : Math<float>::with_sign_of(size, term_factor());
  }

  // Fills the row's slots, which must be empty, and returns its scale.
  XENT_INLINE RowScale write() const {
    if (scale_ == 0) return {};
    take_ids();
    const int count = list_large_entries();
    const float drift = store_logits(count);
    for (int slot = group_.rank(); slot < count; slot += group_.size()) {
      const int32_t index = ids_[slot];
      problem_.tail.bytes_of(row_)[place_of_class(index)] = 0;
      values_[slot] = (index == label_ ? label_entry() : entry(values_[slot] + drift)) / scale_;
    }
    return {scale_, shared_ / scale_};
  }

  XENT_INLINE TailRow tail_row() const {
    if (scale_ == 0) return {};
    return {of_max_.exponent, term_factor() / scale_ / (of_max_.to_byte * kMeanRoundingE5M2)};
  }

 private:
  // Copies the gradients of a row's ids, which are already computed, to the slots after the first
  // `kExactSlots`.
  XENT_INLINE void take_ids() const {
    const Extras& extras = problem_.loss.extras;
    for (int64_t place = group_.rank(); place < extras.entries.count; place += group_.size()) {
      const int64_t at = row_ * extras.entries.count + place;
      const int32_t index = extras.entries.classes[at] - extras.first_class;
      if (index < 0 || index >= problem_.loss.classes) continue;
      ids_[kExactSlots + place] = index;
      values_[kExactSlots + place] = static_cast<const float*>(extras.entries.values)[at] / scale_;
      problem_.tail.bytes_of(row_)[place_of_class(index)] = 0;
    }
    group_.sync();
  }

  // Writes the classes of the label and of the large entries, and returns how many they are.
  XENT_INLINE int list_large_entries() const {
    float cut = kExactShare * rest_ * of_max_.to_byte;
    if (problem_.loss.extras.capped) {  // the bytes include the cap's slope, least at the max
      cut *= Math<float>::max(1 - summary.max * summary.max, kLeastSlope) / 4;
    }
    int count = list_above(cut);
    for (; count > kExactSlots; count = list_above(cut)) cut *= 2;
    group_.sync();
    for (int slot = count + group_.rank(); slot < kExactSlots; slot += group_.size()) {
      ids_[slot] = problem_.loss.classes;
    }
    return count;
  }

  // Lists the classes whose bytes are above the cut. A tile's exponent bounds its bytes, so each
  // thread checks its tiles' exponents first, and reads only the tiles that can reach the cut.
  XENT_INLINE int list_above(float cut) const {
    const Tail& tail = problem_.tail;
    const auto size_of_tile = [&](int32_t tile) XENT_INLINE_LAMBDA {
      return TailRow{of_max_.exponent, 1}.of_tile(tail.exponents_of(tile)[row_]);
    };
    group_.sync();
    int count = label_ >= 0 ? 1 : 0;
    if (label_ >= 0 && group_.rank() == 0) ids_[0] = label_;
    const int32_t last = tail.class_tiles() - 1;
    for (int32_t first = 0; first <= last; first += kTilesAtOnce * group_.size()) {
      const auto own_tile = [&](int i) XENT_INLINE_LAMBDA {
        return first + i * group_.size() + group_.rank();
      };
      uint32_t may_reach = 0;
      XENT_UNROLL
      for (int i = 0; i < kTilesAtOnce; ++i) {
        const float largest = size_of_tile(own_tile(i) < last ? own_tile(i) : last) * kLargestByte;
        may_reach |= uint32_t{own_tile(i) <= last && largest > cut} << i;
      }
      for (; group_.ballot(may_reach != 0) != 0; may_reach &= may_reach - 1) {
        const int32_t tile = own_tile(lowest_bit(may_reach));
        LargeBytes large;
        if (may_reach != 0) large.find(tail.bytes_of(row_), tile, cut / size_of_tile(tile));
        append(large, tile, count);
      }
    }
    return count;
  }

  XENT_INLINE void append(const LargeBytes& large, int32_t tile, int& count) const {
    XENT_UNROLL
    for (int part = 0; part < LargeBytes::kParts; ++part) {
      uint32_t bits = large.bits[part];
      for (uint32_t threads = 0; (threads = group_.ballot(bits != 0)) != 0; bits &= bits - 1) {
        const int slot = count + count_bits(threads & ((1U << group_.rank()) - 1));
        if (bits != 0 && slot < kExactSlots) {
          ids_[slot] = class_at(LargeBytes::place_of(tile, part, lowest_bit(bits)));
        }
        count += count_bits(threads);
      }
    }
  }

  // Computes the listed classes' logits by dot products, and stores them in `values_`. If one is
  // the row's max, it returns the GEMM's max minus that logit, by which the caller corrects them
  // all.
  XENT_INLINE float store_logits(int count) const {
    if (count == (label_ >= 0 ? 1 : 0)) return 0;
    const int64_t hidden = problem_.hidden;
    auto largest = lowest<float>();
    for (int slot = 0; slot < count; ++slot) {
      const int32_t index = ids_[slot];
      if (index == label_ && whole.label_logit != summary.max) continue;
      const float logit = bias_of(problem_.bias, index) +
                          group_.dot(problem_.input + row_ * hidden,
                                     problem_.linear_weight + index * hidden, problem_.hidden);
      largest = Math<float>::max(logit, largest);
      if (group_.rank() == slot % group_.size()) values_[slot] = logit;
    }
    const float drift = summary.max - largest;
    const bool is_max = Math<float>::abs(drift) <= kLargestDrift * Math<float>::abs(summary.max);
    return is_max && !problem_.loss.extras.capped ? drift : 0;
  }

  // The entries leave out label smoothing's term, which is in the row's offset.
  XENT_INLINE float label_entry() const { return label_output() - shared_ * at_label.weight; }

  XENT_INLINE float entry(float logit) const {
    const bool is_above_max = !problem_.loss.extras.capped && logit > summary.max;
    return formula.output(summary, {is_above_max ? summary.max : logit, 0, 0, -0.0F});
  }

  const GemmProblem& problem_;
  const Group& group_;
  int64_t row_;
  int32_t label_;  // −1 if it is in another slice, or is one of several ids
  int32_t* ids_;
  float* values_;
  TailExponent of_max_;
  float rest_;
  float shared_;
  float scale_ = 0;
};

template <class Group>
XENT_INLINE void split_row(const GemmProblem& problem, int64_t row, const Group& group) {
  const SparseRows& entries = problem.entries;
  for (int slot = group.rank(); slot < entries.slots; slot += group.size()) {
    entries.ids[row * entries.slots + slot] = entries.classes;
  }
  const Label<float> label = label_of_row(problem.loss, row);
  RowScale scale;
  TailRow tail_row;
  if (label.kept()) {
    const ExactEntries exact(problem, row, label, group);
    scale = exact.write();
    tail_row = exact.tail_row();
  }
  if (group.rank() != 0) return;
  scale.write(problem, row);
  problem.tail.of_rows[row] = tail_row;
}

}  // namespace xent::gemm
