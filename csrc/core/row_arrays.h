// Reads and writes one row's values in a problem's RowArrays.
#pragma once

#include <cstdint>

#include "core/element.h"
#include "core/problem.h"

namespace xent {

template <class Acc>
XENT_INLINE Acc read_row(const void* array, int64_t position, Acc if_absent) {
  return array != nullptr ? static_cast<const Acc*>(array)[position] : if_absent;
}

// The factor on a row's loss where there are no sample weights.
template <class Acc>
XENT_INLINE Acc sign_of_result(const Extras& extras) {
  return extras.gives_log_probs ? -1 : 1;
}

template <class Acc>
XENT_INLINE Acc read_sample_weight(const Extras& extras, int64_t position) {
  return read_row(extras.rows.sample_weight, position, sign_of_result<Acc>(extras));
}

// A temperature that is not positive and finite becomes NaN, and so do the row's results.
template <class Acc>
XENT_INLINE Acc read_temperature(const RowArrays& arrays, int64_t position) {
  const Acc temperature = read_row(arrays.temperature, position, Acc{1});
  return temperature > 0 && temperature < INFINITY ? temperature : static_cast<Acc>(NAN);
}

template <class Acc>
XENT_INLINE Upstream<Acc> read_upstream(const RowArrays& arrays, int64_t position, Acc of_loss) {
  return {of_loss, read_row(arrays.logsumexp_upstream, position, Acc{0}),
          read_row(arrays.entropy_upstream, position, Acc{0})};
}

// Calls `visit(index, value)` with one thread's share of a kept row's IdEntries that lie in the
// `length` classes from `first` on. The index counts from `first`.
template <class Acc, class Visit>
XENT_INLINE void for_each_id_entry(const Extras& extras, int64_t position, int32_t first,
                                   int32_t length, int rank, int threads, const Visit& visit) {
  const IdEntries& entries = extras.entries;
  XENT_NO_UNROLL
  for (int64_t place = rank; place < entries.count; place += threads) {
    const int64_t at = position * entries.count + place;
    const int32_t index = entries.classes[at] - (extras.first_class + first);
    const Acc value = static_cast<const Acc*>(entries.values)[at];
    if (index >= 0 && index < length) visit(index, value);
  }
}

// Whether a divergence's row counts.
XENT_INLINE bool is_unmasked(const Problem& problem, int64_t position) {
  return problem.classes > 0 && read_row(problem.extras.rows.mask, position, uint8_t{1}) != 0;
}

// The defaults are the stats of an ignored row.
template <class Acc>
struct RowStats {
  Acc logsumexp = 0;
  Acc entropy = 0;
  int64_t argmax = -1;
};

template <class Acc>
XENT_INLINE void write_stats(const RowArrays& arrays, int64_t position,
                             const RowStats<Acc>& stats) {
  static_cast<Acc*>(arrays.logsumexp)[position] = stats.logsumexp;
  static_cast<Acc*>(arrays.entropy)[position] = stats.entropy;
  arrays.argmax[position] = stats.argmax;
}

template <class Acc>
XENT_INLINE void write_bare_loss(const RowArrays& arrays, int64_t position, Acc loss) {
  if (arrays.bare_loss != nullptr) static_cast<Acc*>(arrays.bare_loss)[position] = loss;
}

XENT_INLINE void write_row_scale(const RowArrays& arrays, int64_t position, float scale) {
  if (arrays.row_scales != nullptr) arrays.row_scales[position] = scale;
}

}  // namespace xent
