// Tensors in, a Problem out.
#pragma once

#include <cstdint>

#include "binding/stable_torch.h"
#include "core/problem.h"

namespace xent::binding {

using torch::stable::Tensor;

// A pointer is null where the call has no such tensor.
struct RowTensors {
  const Tensor* sample_weight = nullptr;
  const Tensor* logsumexp_upstream = nullptr;
  const Tensor* entropy_upstream = nullptr;
  const Tensor* bare_loss = nullptr;
  const Tensor* logsumexp = nullptr;
  const Tensor* entropy = nullptr;
  const Tensor* argmax = nullptr;
  const Tensor* carries = nullptr;
  const Tensor* other_carries = nullptr;
};

struct Tensors {
  const Tensor& input;
  const Tensor& target;
  const Tensor& state;
  const Tensor* weight;
  const Tensor* normalizer;
  const Tensor* upstream;
  const Tensor* loss;
  const Tensor* output;
  RowTensors rows = {};
};

// Each fills in the arrays of a problem whose options are set. The Python layer words the errors
// that users see; the checks here only keep a kernel from running out of bounds.
void describe(const Tensors& tensors, int64_t class_axis, Problem& problem);

// Both weights have been broadcast to the input's shape.
void describe_points(const Tensors& tensors, const Tensor* pos_weight, Problem& problem);

// The output of kLogsumexp is its value, or given an upstream gradient its own.
void describe_softmax(const Tensor& input, const Tensor& output, const Tensor* upstream,
                      int64_t class_axis, Problem& problem);

}  // namespace xent::binding
