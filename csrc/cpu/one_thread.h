// A group of one thread, for the steps in core/ that a GPU shares out among a warp or a block.
#pragma once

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
};

}  // namespace xent::cpu
