// Reads and writes one row's values in a problem's RowArrays.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace xent {

template <class Acc>
XENT_INLINE Acc read_row(const void* array, int64_t position, Acc if_absent) {
  return array != nullptr ? static_cast<const Acc*>(array)[position] : if_absent;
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

}  // namespace xent
