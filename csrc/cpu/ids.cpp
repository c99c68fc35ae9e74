#include "cpu/ids.h"

#include "core/gemm/problem.h"
#include "cpu/one_thread.h"

namespace xent::cpu {
namespace {

template <class Acc>
void run_row(const IdsProblem& problem, int64_t row) {
  if (problem.step == IdStep::kChooseLabels) {
    choose_label(problem, row, OneThread{});
    return;
  }
  for (int64_t place = 0; place < problem.count; ++place) {
    const Id<Acc> id(problem, row, place);
    if (problem.linear_weight == nullptr) {
      id.run();
    } else if (id.index() >= 0) {
      const BFloat16* weight = problem.linear_weight + int64_t{id.index()} * problem.hidden;
      id.set_logit(OneThread::dot(problem.input + row * problem.hidden, weight, problem.hidden) +
                   gemm::bias_of(problem.bias, id.index()));
    }
  }
}

}  // namespace

void run_ids(const IdsProblem& problem, ParallelFor parallel_for) {
  const auto work = [](int64_t first, int64_t end, void* context) {
    const auto& own = *static_cast<const IdsProblem*>(context);
    const auto run = own.loss.logits.dtype == DType::kFloat64 ? run_row<double> : run_row<float>;
    for (int64_t row = first; row < end; ++row) run(own, row);
  };
  parallel_for(problem.loss.rows, work, const_cast<IdsProblem*>(&problem));
}

}  // namespace xent::cpu
