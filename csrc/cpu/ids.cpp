#include "cpu/ids.h"

#include "cpu/one_thread.h"

namespace xent::cpu {
namespace {

template <class Acc>
void run_row(const IdsProblem& problem, int64_t row) {
  if (problem.step == IdStep::kChooseLabels) {
    choose_label(problem, row, OneThread{});
    return;
  }
  for (int64_t place = 0; place < problem.count; ++place) Id<Acc>(problem, row, place).run();
}

template <class Acc>
void run_row(const IdSoftmaxProblem& problem, int64_t row) {
  const OneThread group;
  IdSoftmax<Acc, OneThread>(problem, row, group).run();
}

template <class AnyProblem>
void run_rows(const AnyProblem& problem, ParallelFor parallel_for) {
  const bool is_float64 = problem.loss.logits.dtype == DType::kFloat64;
  in_parallel(problem.loss.rows, parallel_for, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      is_float64 ? run_row<double>(problem, row) : run_row<float>(problem, row);
    }
  });
}

}  // namespace

void run_ids(const IdsProblem& problem, ParallelFor parallel_for) {
  run_rows(problem, parallel_for);
}

void run_ids(const IdSoftmaxProblem& problem, ParallelFor parallel_for) {
  run_rows(problem, parallel_for);
}

}  // namespace xent::cpu
