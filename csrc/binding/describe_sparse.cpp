// The problems of a few classes in each row of a linear layer.
#include <cstdint>

#include "binding/describe.h"
#include "binding/describe_tail.h"

namespace xent::binding {
namespace {

// It must have at least these sizes.
Matrix describe_matrix(const MaybeTensor& tensor, const char* name, int64_t rows, int64_t columns,
                       const Describer& describer, bool written = false) {
  require(given(tensor, name).dim() == 2 && tensor->size(0) >= rows && tensor->size(1) >= columns,
          name);
  Matrix matrix{describer.array(*tensor, name, written), tensor->strides()[0],
                tensor->strides()[1]};
  require(is_floating(matrix.dtype), name);
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(matrix.data));
  matrix.is_packed = matrix.column_stride == 1 && columns % gemm::kAlignment == 0 &&
                     (address | matrix.row_stride * size_of(matrix.dtype)) % 16 == 0;
  return matrix;
}

// `by_class` has a row for each class, and the hidden size.
template <class Product, class Call>
Product describe_product(const Call& call, const Tensor& by_class, DType dtype,
                         const Describer& describer) {
  require(by_class.dim() == 2 && is_floating(dtype), "linear_weight");
  Product product;
  product.entries = describe_entries(call.indices, call.values, by_class.size(0), dtype, describer);
  product.hidden = describer.classes();
  product.dtype = dtype;
  return product;
}

}  // namespace

SparseRows describe_entries(const MaybeTensor& indices, const MaybeTensor& values, int64_t classes,
                            DType dtype, const Describer& describer) {
  require(given(values, "values").dim() == 2 && values->numel() <= UINT32_MAX &&
              values->size(0) <= INT32_MAX && values->size(1) <= kMaxClasses &&
              classes <= INT32_MAX,
          "values");
  const int64_t size = values->numel();
  const DType wide = accumulator_of(dtype);
  return {static_cast<int32_t>(values->size(0)),
          static_cast<int32_t>(values->size(1)),
          static_cast<int32_t>(classes),
          describer.typed<int32_t>(given(indices, "indices"), "indices", size),
          {describer.data(values, "values", wide, size, true), wide}};
}

SparseLogits describe(const SparseLogitsCall& call) {
  const Tensor& weight = given(call.linear_weight, "linear_weight");
  const Describer describer(weight, 1);
  const DType dtype = dtype_of(given(call.input, "input"), "input");
  auto problem = describe_product<SparseLogits>(call, weight, dtype, describer);
  const int32_t hidden = problem.hidden, classes = problem.entries.classes;
  problem.input = describe_matrix(call.input, "input", problem.entries.rows, hidden, describer);
  problem.linear_weight = describe_matrix(weight, "linear_weight", classes, hidden, describer);
  if (call.linear_bias) {
    problem.bias = describe_matrix(call.linear_bias, "linear_bias", classes, 1, describer);
  }
  return problem;
}

SparseInputGradient describe(const SparseInputCall& call) {
  const Tensor& weight = given(call.linear_weight, "linear_weight");
  const Describer describer(weight, 1);
  const DType dtype = dtype_of(given(call.like, "like"), "like");
  auto problem = describe_product<SparseInputGradient>(call, weight, dtype, describer);
  const SparseRows& entries = problem.entries;
  problem.linear_weight =
      describe_matrix(weight, "linear_weight", entries.classes, problem.hidden, describer);
  problem.sums = describe_matrix(call.sums, "sums", entries.rows, problem.hidden, describer, true);
  return problem;
}

SparseWeightGradient describe(const SparseWeightCall& call) {
  const Tensor& sums = given(call.sums, "sums");
  const Describer describer(sums, 1);
  const DType dtype = dtype_of(given(call.input, "input"), "input");
  auto problem = describe_product<SparseWeightGradient>(call, sums, dtype, describer);
  const SparseRows& entries = problem.entries;
  const int32_t hidden = problem.hidden;
  problem.order =
      describer.typed<const int64_t>(given(call.order, "order"), "order", entries.size());
  problem.input = describe_matrix(call.input, "input", entries.rows, hidden, describer);
  problem.row_scales = describer.typed<const float>(call.row_scales, "row_scales", entries.rows);
  problem.sums = describe_matrix(sums, "sums", entries.classes, hidden, describer, true);
  problem.chunk_sums = describe_matrix(call.chunk_sums, "chunk_sums", entries.size() / kSparseChunk,
                                       hidden, describer, true);
  return problem;
}

}  // namespace xent::binding
