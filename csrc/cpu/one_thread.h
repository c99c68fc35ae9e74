// A group of one thread, for the steps in core/ that a GPU shares out among a warp or a block.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace xent::cpu {

struct OneThread {
  static int size() { return 1; }
  static int rank() { return 0; }

  template <class Value>
  static Value max(Value value) {
    return value;
  }

  template <class... Values>
  static void sum(Values&... /*values*/) {}

  static uint32_t ballot(bool condition) { return condition ? 1 : 0; }
  static bool any(bool condition) { return condition; }
  static void sync() {}
  static void prefetch(const void* /*elements*/, int /*count*/) {}
  static int32_t increment(int32_t& counter) { return counter++; }

  static float dot(const BFloat16* left, const BFloat16* right, int32_t length) {
    float sum = 0;
    for (int32_t i = 0; i < length; ++i) sum += widen(left[i]) * widen(right[i]);
    return sum;
  }
};

}  // namespace xent::cpu
