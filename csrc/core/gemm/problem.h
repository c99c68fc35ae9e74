// The arguments of our GEMM, which computes one tile of a linear layer's logits and their loss. The
// logits stay in float32 registers.
//
// Forward multiplies `input` by `linear_weight`, and reduces each row to a slice record (slice.h).
// It may also store E = exp(z − shift) in `tile`, with 0 for the label. The shift is a number near
// the row's max.
//
// Backward computes one scale for each row, and writes the label's entry into the tile. The
// gradient of the logits is then scale·(tile + offset), and the caller multiplies it with cuBLAS.
// The offset is label smoothing's term, or 0.
//
// For the FP8 backward pass, forward stores a `tail` instead of a tile. The gradient is then
// scale·(tail + exact entries + offset·class weights).
//
// For a top-k, forward stores the float32 `logits`, and the partial records of segments.h.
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
  kExact,       // the GEMM stores the gradient directly; only for a gradient through the entropy
};

// A partial record summarises one row of one class tile. This counts its floats: the max, the sum,
// and those that the options need.
XENT_INLINE constexpr int partial_values(bool smoothed, bool counts_peaks, bool keeps_stats) {
  return 2 + (smoothed ? 2 : 0) + (counts_peaks ? 1 : 0) + (keeps_stats ? 3 : 0);
}

// For log-probabilities, partial records are first merged in groups of this many classes, and then
// the groups are merged in order. If every slice starts at a multiple of this, the result has the
// same bits as an unsliced row.
constexpr int kGroupClasses = 32 * kTileClasses;

// How many entries of a row the FP8 backward pass keeps in float32: the label's, and those of the
// largest probabilities.
constexpr int kExactSlots = 32;

XENT_INLINE float bias_of(const BFloat16* bias, int64_t index) {
  return bias != nullptr ? widen(bias[index]) : 0;
}

// The 32-bit words that a GPU needs to schedule the tiles (see cuda/gemm/schedule.cuh).
constexpr int64_t schedule_words(int64_t rows) {
  return 4 + 2 * ceil_div<int64_t>(rows, kTileRows);
}

// The size of the scratch memory, which holds the schedule, the partial records and the labels'
// logits. Backward needs only the schedule, so it passes 0 for `classes`.
constexpr int64_t scratch_floats(int64_t rows, int64_t classes, int values) {
  return schedule_words(rows) + rows * (ceil_div<int64_t>(classes, kTileClasses) * values + 1);
}

struct GemmProblem {
  // Describes the loss, without an array of logits. The labels must be contiguous int64, the slice
  // records must be given, and the pass must be kLoss or kGradient.
  Problem loss;
  Source source = Source::kKept;

  int32_t hidden = 0;
  const BFloat16* input = nullptr;          // rows × hidden
  const BFloat16* linear_weight = nullptr;  // classes × hidden
  const BFloat16* bias = nullptr;           // may be null

  // rows × pitch, with zeros past the last class. It may be null in a forward pass.
  BFloat16* tile = nullptr;
  int32_t pitch = 0;
  // One shift for each row, or null. Forward writes them, and backward reads them. All the slices
  // of a row use the shift that forward wrote last.
  float* shifts = nullptr;
  float* scratch = nullptr;  // forward only
  int32_t* schedule = nullptr;

  // One offset for each row, or null. Backward writes label smoothing's term here. With class
  // weights that term differs by class, so only a `tail` can use offsets then.
  float* row_offsets = nullptr;

  Tail tail;  // empty if there is a `tile`; it needs no shifts
  SparseRows entries;

  // The ids to leave out of the record and the tile, for `append_rest` (see id_softmax.h). For each
  // row and class tile, `left_out_starts` has the index of the first id in or after that tile. One
  // more index ends the row.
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

  // Whether backward must rewrite every entry of the tile, because the gradient is not just
  // scale·(exponentials + offset).
  XENT_INLINE bool rewrites_tile() const {
    return source != Source::kExact && row_offsets == nullptr &&
           (is_smoothed() || has_entropy_upstream());
  }

  // Whether the rewrite takes logs of the stored exponentials. If those are too coarse for a row,
  // the GEMM runs again and stores that row's gradient directly.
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
