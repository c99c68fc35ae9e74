#include "cpu/tile_steps.h"

#include <cstring>
#include <vector>

#include "cpu/one_thread.h"

namespace xent::cpu {
namespace {

template <class T>
void narrow_rows(int64_t first, int64_t end, void* context) {
  const auto& problem = *static_cast<const NarrowingProblem*>(context);
  std::vector<T> gradient(static_cast<size_t>(problem.pitch));
  for (int64_t index = first; index < end; ++index) {
    const NarrowedRow row(problem, index);
    float* logits = problem.tile + index * problem.pitch;
    for (int32_t at = 0; at < problem.pitch; ++at) {
      float values[] = {logits[at]};
      row.differentiate(at, values);
      write(gradient.data(), at, values[0]);
    }
    row.finish(gradient.data(), OneThread{});
    if (!gradient.empty()) memcpy(logits, gradient.data(), gradient.size() * sizeof(T));
  }
}

template <class T>
void scale_rows(const InputScaling& scaling) {
  const float divisor = scaling.choose_divisor(OneThread{});
  scaling.write_divisors(divisor);
  const auto* input = static_cast<const T*>(scaling.input);
  auto* result = static_cast<T*>(scaling.result);
  for (int64_t row = 0; scaling.columns > 0 && row < scaling.result_rows; ++row) {
    const float factor = scaling.factor(row, divisor);
    const int64_t first = row * scaling.columns;
    if (input == nullptr) InputScaling::write_parts(result + first, factor);
    for (int64_t at = first; input != nullptr && at < first + scaling.columns; ++at) {
      write(result, at, factor == 0 ? 0 : factor * widen(input[at]));
    }
  }
}

}  // namespace

void narrow_gradient(const NarrowingProblem& problem, ParallelFor parallel_for) {
  const auto work = problem.dtype == DType::kFloat16 ? narrow_rows<Half> : narrow_rows<BFloat16>;
  parallel_for(problem.loss.rows, work, const_cast<NarrowingProblem*>(&problem));
}

void scale_input(const InputScaling& scaling) {
  (scaling.dtype == DType::kFloat16 ? scale_rows<Half> : scale_rows<BFloat16>)(scaling);
}

}  // namespace xent::cpu
