// Walks a range of rows. One source, walk_body.h, is compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace xent::cpu {

// Returns the sum of the losses of the rows in [first, end).
using Walk = double(const Problem& problem, int64_t first, int64_t end);

namespace portable {
Walk walk;
}

#ifdef __x86_64__
namespace avx2 {
Walk walk;
}

namespace avx512 {
Walk walk;
}
#endif

// The rows that AcrossRows takes at a time: a multiple of every instruction set's vector, and
// several cache lines of an inner axis.
constexpr int kPanelRows = 128;

}  // namespace xent::cpu
