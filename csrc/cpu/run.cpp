// Shares a problem's rows out among threads.
#include "cpu/run.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>

#include "core/steps.h"
#include "cpu/walk.h"

namespace xent::cpu {
namespace {

// About ten microseconds of work, which is enough to pay for waking a thread.
constexpr int64_t kElementsPerTask = 16384;

// From this size on, glibc maps fresh pages for every allocation. Below it, it reuses its heap.
constexpr size_t kHugePagesFromBytes = size_t{32} << 20;

std::mutex guesses_mutex;
GuessSlot guesses[kGuessSlots];

// The tasks depend on the problem alone, so the sums do not depend on the threads.
class Tasks {
 public:
  Tasks(int64_t rows, int64_t rows_each, ParallelFor parallel_for)
      : rows_(rows),
        rows_each_(rows_each * std::max<int64_t>(1, ceil_div(rows, rows_each * kMaxPartials))),
        parallel_for_(parallel_for) {}

  // Adds up `work(first row, end row)` over the tasks, with `partials` as scratch. Without
  // `partials` the work is only done.
  template <class Work>
  double sum(double* partials, const Work& work) const {
    const int64_t count = ceil_div(rows_, rows_each_);
    if (count <= 1) return work(0, rows_);
    auto body = [&](int64_t first, int64_t end) {
      for (int64_t task = first; task < end; ++task) {
        const double part = work(task * rows_each_, std::min(rows_, (task + 1) * rows_each_));
        if (partials != nullptr) partials[task] = part;
      }
    };
    using Body = decltype(body);
    parallel_for_(
        count,
        [](int64_t first, int64_t end, void* self) { (*static_cast<Body*>(self))(first, end); },
        &body);
    double total = 0;
    for (int64_t task = 0; partials != nullptr && task < count; ++task) total += partials[task];
    return total;
  }

 private:
  int64_t rows_;
  int64_t rows_each_;
  ParallelFor parallel_for_;
};

// Returns Σ weight[label] over the kept rows, and lowers `first_bad` to any row out of range.
template <class Acc>
double count_labels(const Problem& problem, int64_t first, int64_t end,
                    std::atomic<int64_t>& first_bad) {
  const Axis& inner = problem.layout.axes[0];
  double weight = 0;
  while (first < end) {
    const int64_t line_end = std::min(end, (first / inner.size + 1) * inner.size);
    for (int64_t offset = problem.layout.locate(first).target; first < line_end; ++first) {
      const auto label = interpret_label<Acc>(problem, read_integer(problem.target, offset));
      if (label.status == RowStatus::kBadLabel) {
        int64_t known = first_bad;
        while (first < known && !first_bad.compare_exchange_weak(known, first)) {
        }
        return weight;
      }
      weight += label.weight;
      offset += inner.strides.target;
    }
  }
  return weight;
}

int64_t rows_per_task(const Problem& problem) {
  const auto rows = ceil_div<int64_t>(kElementsPerTask, std::max(problem.classes, 1));
  const bool whole_panels = rows >= kPanelRows || problem.logits.class_stride != 1;
  return whole_panels ? round_up<int64_t>(rows, kPanelRows) : rows;
}

// Page faults on a new gradient's 4 KiB pages take longer than all the arithmetic. madvise is only
// advice, so its failure is ignored.
void ask_for_huge_pages([[maybe_unused]] const Operand& output) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  void* start = output.data;
  auto bytes = static_cast<size_t>(output.extent * size_of(output.dtype));
  if (bytes < kHugePagesFromBytes || std::align(kHugePage, kHugePage, start, bytes) == nullptr)
    return;
  madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

Walk* walk_for([[maybe_unused]] InstructionSet set) {
#ifdef __x86_64__
  if (set == InstructionSet::kAvx512) return avx512::walk;
  if (set == InstructionSet::kAvx2) return avx2::walk;
#endif
  return portable::walk;
}

std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> sets{InstructionSet::kPortable};
#ifdef __x86_64__
  const bool has_f16c = __builtin_cpu_supports("f16c");
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c) return sets;
  sets.push_back(InstructionSet::kAvx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(InstructionSet::kAvx512);
  }
#endif
  return sets;
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = detect_instruction_sets();
  return sets;
}

const char* name_of(InstructionSet set) {
  static constexpr const char* kNames[] = {"portable", "avx2", "avx512"};
  return kNames[static_cast<int>(set)];
}

std::optional<BadLabel> run(const Problem& problem, ParallelFor parallel_for, InstructionSet set) {
  double kept_weight = 0;
  if (problem.computes_loss() && problem.has_labels() && !problem.is_pointwise()) {
    std::atomic<int64_t> first_bad = problem.rows;
    const auto count =
        problem.logits.dtype == DType::kFloat64 ? count_labels<double> : count_labels<float>;
    kept_weight = Tasks(problem.rows, kElementsPerTask, parallel_for)
                      .sum(problem.partial_weights(), [&](int64_t first, int64_t end) {
                        return count(problem, first, end, first_bad);
                      });
    if (first_bad < problem.rows) {
      return describe_bad_label(problem, problem.layout.locate(first_bad));
    }
  }

  if (problem.pass != Pass::kLoss && problem.pass != Pass::kGradient) {
    const std::scoped_lock lock(guesses_mutex);
    GuessSlot& slot = guesses[guess_slot_of(problem)];
    State& state = *problem.state;
    if (problem.computes_loss()) {
      state = begin_forward(problem, kept_weight, slot);
    } else {
      state = check_guess(state.factor, state.guess, problem.upstream.at(0));
      slot.observe(problem.upstream.at(0));
    }
  }
  const auto output = Output<double>::of(problem);
  if (output.leaves_nothing_to_do(problem)) return std::nullopt;

  if (output.wanted) ask_for_huge_pages(problem.output);
  Walk* const walk = walk_for(set);
  const double loss =
      Tasks(problem.rows, rows_per_task(problem), parallel_for)
          .sum(problem.sums_loss() ? problem.partial_losses() : nullptr,
               [&](int64_t first, int64_t end) { return walk(problem, first, end); });
  if (problem.sums_loss()) end_forward(problem, loss, kept_weight);
  return std::nullopt;
}

}  // namespace xent::cpu
