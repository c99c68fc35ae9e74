// The CPU code's entry point.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/label.h"
#include "core/problem.h"

namespace xent::cpu {

// Calls `work(first, end, context)` on ranges that cover [0, count), on any threads, and returns
// when all are done. `work` never throws.
using ParallelFor = void (*)(int64_t count, void (*work)(int64_t, int64_t, void*), void* context);

// The same for a lambda, which takes `first` and `end`.
template <class Work>
void in_parallel(int64_t count, ParallelFor parallel_for, Work work) {
  const auto call = [](int64_t first, int64_t end, void* context) {
    (*static_cast<Work*>(context))(first, end);
  };
  parallel_for(count, call, &work);
}

enum class InstructionSet : uint8_t { kPortable, kAvx2, kAvx512 };

// The instruction sets that this machine supports, with the fastest last.
const std::vector<InstructionSet>& instruction_sets();

const char* name_of(InstructionSet set);

// Does nothing if a label is out of range, and returns the first such. The result's bits do not
// depend on the number of threads.
std::optional<BadLabel> run(const Problem& problem, ParallelFor parallel_for, InstructionSet set);

}  // namespace xent::cpu
