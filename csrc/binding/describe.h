// Tensors in, a Problem out.
#pragma once

#include <cstdint>
#include <optional>

#include "binding/stable_torch.h"
#include "core/problem.h"

namespace xent::binding {

using torch::stable::Tensor;

struct Tensors {
  const Tensor& input;
  const Tensor& target;
  const std::optional<Tensor>& weight;
  const std::optional<Tensor>& normalizer;
  const std::optional<Tensor>& upstream;
  const std::optional<Tensor>& loss;
  const std::optional<Tensor>& output;
  const Tensor& state;
};

// Fills in the arrays of a problem whose options are set. The Python layer words the errors that
// users see; the checks here only keep a kernel from running out of bounds.
void describe(const Tensors& tensors, int64_t class_axis, Problem& problem);

}  // namespace xent::binding
