// One tile of a linear layer and its loss, for the GEMM that never rounds a logit.
//
// A forward pass multiplies `input` by `linear_weight`, and sums each row into its slice record. It
// may also store E = exp(z − shift) in `tile`, with 0 in the label's place, for a shift near the
// row's max. A backward pass finds one scale for each row, and fills in the label's entry, so that
// the gradient of the logits is scale·(tile + offset). The caller then multiplies the tile with
// cuBLAS. A row's offset is label smoothing's share, and else 0.
//
// For the FP8 backward pass it stores a `tail` in the place of the tile. The gradient is then
// scale·(tail + exact entries + offset·class weights).
//
// For a top-k it stores the float32 `logits`, and the partial records of segments.h.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/gemm/tail.h"
#include "core/problem.h"
#include "core/row_arrays.h"
#include "core/sorted_ids.h"
#include "core/sparse.h"

namespace xent::gemm {

// Where a backward pass gets its tile.
enum class Source : uint8_t {
  kKept,        // forward has stored the exponentials
  kRecomputed,  // the GEMM stores them again, to the same bits
  kExact,       // the GEMM stores the gradient itself; only beside an entropy's upstream gradient
};

// The floats in a partial record: the max and the sum, then what the options add.
XENT_INLINE constexpr int partial_values(bool smoothed, bool counts_peaks, bool keeps_stats) {
  return 2 + (smoothed ? 2 : 0) + (counts_peaks ? 1 : 0) + (keeps_stats ? 3 : 0);
}

// For log-probabilities, partial records are merged in groups of this many classes, and the groups
// in order. So slices that start at multiples of it give the bits of a whole row.
constexpr int kGroupClasses = 32 * kTileClasses;

// The exact entries that a row of a tail may have: the label's, and the large probabilities.
constexpr int kExactSlots = 32;

XENT_INLINE float bias_of(const BFloat16* bias, int64_t index) {
  return bias != nullptr ? widen(bias[index]) : 0;
}

// The 32-bit words that a GPU needs to schedule the tiles (see cuda/gemm/schedule.cuh).
constexpr int64_t schedule_words(int64_t rows) {
  return 4 + 2 * ceil_div<int64_t>(rows, kTileRows);
}

// The floats of a call's scratch: the schedule, the partial records and the labels' logits.
// Backward needs only the first, and passes no classes.
constexpr int64_t scratch_floats(int64_t rows, int64_t classes, int values) {
  return schedule_words(rows) + rows * (ceil_div<int64_t>(classes, kTileClasses) * values + 1);
}

struct GemmProblem {
  // The loss on the logits, which have no array. Its labels are contiguous int64, it has slice
  // records, and its pass is kLoss or kGradient.
  Problem loss;
  Source source = Source::kKept;

  int32_t hidden = 0;
  const BFloat16* input = nullptr;          // rows × hidden
  const BFloat16* linear_weight = nullptr;  // classes × hidden
  const BFloat16* bias = nullptr;           // may be null

  // rows × pitch, with zeros past the last class. It may be null in a forward pass.
  BFloat16* tile = nullptr;
  int32_t pitch = 0;
  // Forward writes these if they are given, and backward reads them. All the slices of a row use
  // the shifts of the one that forward saw last.
  float* shifts = nullptr;
  float* scratch = nullptr;  // forward only
  int32_t* schedule = nullptr;

  // Backward writes these beside the loss's `row_scales`, if they are given. They serve smoothing,
  // but beside a `tile` only without class weights.
  float* row_offsets = nullptr;

  Tail tail;  // it has no rows beside a `tile`, and needs no shifts
  SparseRows entries;

  // With these, the record and the tile are those of the row's rest (see id_softmax.h). Each row
  // has a start for each class tile and one more: the place of its first id from there on.
  SortedIds left_out;
  const int32_t* left_out_starts = nullptr;

  float* logits = nullptr;  // rows × pitch, in whole class tiles

  XENT_INLINE bool has_tail() const { return tail.rows > 0; }

  XENT_INLINE int32_t rows() const { return static_cast<int32_t>(loss.rows); }
  XENT_INLINE int32_t class_tiles() const { return ceil_div(loss.classes, kTileClasses); }
  XENT_INLINE bool is_smoothed() const { return loss.smoothing != 0; }
  XENT_INLINE bool counts_peaks() const {
    return loss.extras.keeps_stats || loss.extras.gives_log_probs;
  }
  XENT_INLINE int values_in_partial() const {
    return partial_values(is_smoothed(), counts_peaks(), loss.extras.keeps_stats);
  }
  XENT_INLINE bool has_entropy_upstream() const {
    return loss.extras.rows.entropy_upstream != nullptr;
  }

  // Whether the gradient is more than a multiple of the exponentials and an offset, so that
  // backward must rewrite every entry.
  XENT_INLINE bool rewrites_tile() const {
    return source != Source::kExact && row_offsets == nullptr &&
           (is_smoothed() || has_entropy_upstream());
  }

  // Whether the rewrite may find rows whose gradient the GEMM must store itself.
  XENT_INLINE bool checks_logs() const { return rewrites_tile() && has_entropy_upstream(); }

  XENT_INLINE GemmProblem with_exact_source() const {
    GemmProblem exact = *this;
    exact.source = Source::kExact;
    return exact;
  }

  XENT_INLINE float* partial_record(int64_t row, int32_t class_tile) const {
    return scratch + (row * class_tiles() + class_tile) * values_in_partial();
  }

  XENT_INLINE float* label_logits() const { return partial_record(loss.rows, 0); }
};

// A row's gradient is scale·(its entries in the tile + offset).
struct RowScale {
  float scale = 0;
  float offset = 0;

  XENT_INLINE void write(const GemmProblem& problem, int64_t row) const {
    write_row_scale(problem.loss.extras.rows, row, scale);
    if (problem.row_offsets != nullptr) problem.row_offsets[row] = offset;
  }
};

}  // namespace xent::gemm
