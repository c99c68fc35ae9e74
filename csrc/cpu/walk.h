// Walks a range of rows. One source, walk_body.h, is compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace xent {
struct SegmentProblem;
}

namespace xent::cpu {

// Returns the sum of the losses of the rows in [first, end).
using Walk = double(const Problem& problem, int64_t first, int64_t end);

// Writes the partial records of one row (see along_segments.h).
using SegmentWalk = void(const SegmentProblem& problem, int64_t row, bool repeats);

namespace portable {
Walk walk;
SegmentWalk walk_segments;
}  // namespace portable

#ifdef __x86_64__
namespace avx2 {
Walk walk;
SegmentWalk walk_segments;
}  // namespace avx2

namespace avx512 {
Walk walk;
SegmentWalk walk_segments;
}  // namespace avx512
#endif

// The rows that AcrossRows takes at a time: a multiple of every instruction set's vector, and
// several cache lines of an inner axis.
constexpr int kPanelRows = 128;

}  // namespace xent::cpu
