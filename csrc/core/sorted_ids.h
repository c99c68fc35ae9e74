// Several ids in each row, in rising order, so that repeats are neighbours and padding comes last.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace xent {

struct SortedIds {
  int32_t count = 0;                 // in each row
  const int64_t* classes = nullptr;  // rows × count; padding has the number of all classes

  XENT_INLINE const int64_t* of_row(int64_t position) const { return classes + position * count; }

  // Calls `visit(index)` with a row's ids among the `length` classes from `first` on. The index
  // counts from `first`.
  template <class Visit>
  XENT_INLINE void for_each_within(int64_t position, int32_t first, int32_t length,
                                   const Visit& visit) const {
    const int64_t* ids = of_row(position);
    int32_t place = 0;
    for (int32_t end = count; place < end;) {
      const int32_t middle = (place + end) / 2;
      place = ids[middle] < first ? middle + 1 : place;
      end = ids[middle] < first ? end : middle;
    }
    for (; place < count && ids[place] < first + length; ++place) {
      visit(static_cast<int32_t>(ids[place] - first));
    }
  }
};

}  // namespace xent
