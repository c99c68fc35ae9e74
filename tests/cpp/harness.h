// Just enough to count failed expectations, and a problem whose answer is known.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include "core/problem.h"

namespace xent::test {

inline int failures = 0;

inline void expect(bool holds, const std::string& what) {
  if (holds) return;
  ++failures;
  std::printf("FAILED: %s\n", what.c_str());
}

inline int exit_code() { return failures == 0 ? 0 : 1; }

// Dense logits of shape (outer, classes, inner), and their labels. It points at no memory.
inline Problem shaped(int64_t outer, int32_t classes, int64_t inner, DType dtype, Pass pass) {
  Problem problem;
  problem.rows = outer * inner;
  problem.classes = problem.all_classes = classes;
  problem.pass = pass;
  problem.logits = {{nullptr, dtype}, inner, outer * classes * inner};
  problem.output = problem.logits;
  problem.target.dtype = DType::kInt64;
  const int64_t plane = classes * inner;
  Axis axes[] = {{outer, {plane, inner, plane, 0, inner}}, {inner, {1, 1, 1, 0, 1}}};
  problem.layout = make_row_layout(axes, 2);
  return problem;
}

// Float32 logits and labels, with the mean loss and its gradient worked out in double precision.
class Example {
 public:
  Example(int64_t outer, int32_t classes, int64_t inner)
      : problem(shaped(outer, classes, inner, DType::kFloat32, Pass::kLossAndGradient)),
        logits(static_cast<size_t>(problem.logits.extent)),
        gradient(logits.size(), NAN),
        state(static_cast<size_t>(state_doubles(problem.rows))),
        exact_gradient_(logits.size()) {
    for (size_t i = 0; i < logits.size(); ++i) logits[i] = 6 * std::sin(static_cast<float>(i));
    const auto rows = static_cast<double>(problem.rows);
    for (int64_t row = 0; row < problem.rows; ++row) {
      labels.push_back(row * 7919 % classes);
      const auto at = [&](int64_t index) {
        return static_cast<size_t>((row / inner * classes + index) * inner + row % inner);
      };
      const auto term = [&](int64_t index) { return std::exp(double{logits[at(index)]}); };
      double sum = 0;
      for (int index = 0; index < classes; ++index) sum += term(index);
      for (int index = 0; index < classes; ++index) {
        exact_gradient_[at(index)] = (term(index) / sum - (index == labels.back() ? 1 : 0)) / rows;
      }
      exact_loss_ -= std::log(term(labels.back()) / sum) / rows;
    }
  }

  // `place(vector)` returns where the kernels will find that vector.
  template <class Place>
  void bind(const Place& place) {
    problem.logits.data = place(logits);
    problem.target.data = place(labels);
    problem.output.data = place(gradient);
    problem.loss.data = place(loss);
    problem.state = static_cast<State*>(place(state));
  }

  void verify(const std::string& name) const {
    const auto near = [](double actual, double exact) {
      return std::abs(actual - exact) <= 1e-5 * std::abs(exact);
    };
    size_t wrong = 0;
    for (size_t i = 0; i < gradient.size(); ++i)
      wrong += near(gradient[i], exact_gradient_[i]) ? 0 : 1;
    const std::string shape = name + " with " + std::to_string(problem.classes) + " classes: ";
    expect(near(loss[0], exact_loss_), shape + "the loss");
    expect(wrong == 0, shape + "the gradient");
  }

  Problem problem;
  std::vector<float> logits;
  std::vector<int64_t> labels;
  std::vector<float> gradient;
  std::vector<float> loss{NAN};
  std::vector<double> state;

 private:
  std::vector<double> exact_gradient_;
  double exact_loss_ = 0;
};

// Long rows, rows of middling length, short rows, and an inner class axis.
inline std::vector<Example> examples() {
  return {{3, 50257, 1}, {70, 1001, 1}, {5000, 10, 1}, {2, 19, 333}};
}

}  // namespace xent::test
