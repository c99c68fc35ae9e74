// The problems of the FP8 backward pass's products.
#include "binding/describe_tail.h"

#include "binding/describe.h"

namespace xent::binding {
namespace {

// It leaves room to round a side up in 32 bits.
constexpr int64_t kLongestSide = INT32_MAX - gemm::kChunkTokens;

int32_t side_of(const MaybeTensor& matrix, const char* name, int axis) {
  require(matrix && matrix->dim() == 2 && matrix->size(axis) <= kLongestSide, name);
  return static_cast<int32_t>(matrix->size(axis));
}

AnyArray describe_sums(const MaybeTensor& sums, int64_t rows, const Describer& describer) {
  const int64_t hidden = describer.classes();
  if (dtype_of(*sums, "sums") == DType::kBFloat16) {
    return {aligned_matrix<BFloat16>(describer, sums, "sums", rows, hidden), DType::kBFloat16};
  }
  return {aligned_matrix<float>(describer, sums, "sums", rows, hidden), DType::kFloat32};
}

// Gives a problem its parts of a buffer of bytes.
template <class HasParts>
void lay_out(HasParts& problem, const MaybeTensor& buffer, const char* name,
             const Describer& describer) {
  gemm::Parts counted;
  problem.lay_out(counted);
  gemm::Parts parts(aligned_matrix<uint8_t>(describer, buffer, name, 1, counted.bytes()));
  problem.lay_out(parts);
}

gemm::Tail describe_whole_tail(const TailProductCall& call, const Describer& describer) {
  gemm::Tail tail = describe_tail(call.tile, call.exponents, call.classes, describer);
  tail.of_rows = describe_tail_rows(call.tail_rows, tail.rows, describer);
  require(tail.rows > 0 && tail.classes > 0 && describer.classes() > 0, "tile");
  return tail;
}

template <class Product>
Product describe_product(const TailGemmCall& call, const Describer& describer) {
  Product product;
  product.tail = describe_whole_tail(call, describer);
  product.hidden = describer.classes();
  lay_out(product, call.scratch, "scratch", describer);
  product.sums = describe_sums(call.sums, product.rows, describer);
  product.adds = call.adds != 0;
  require(!product.adds || product.sums.dtype == DType::kFloat32, "sums");
  require(call.left.has_value() == call.right.has_value(), "right");
  product.left = describer.typed<const float>(call.left, "left", product.rows);
  product.right = describer.typed<const float>(call.right, "right", product.hidden);
  return product;
}

const float* describe_row_scales(const MaybeTensor& scales, int64_t rows,
                                 const Describer& describer) {
  return describer.typed<const float>(given(scales, "row_scales"), "row_scales", rows);
}

}  // namespace

gemm::Tail describe_tail(const MaybeTensor& tile, const MaybeTensor& exponents, int64_t classes,
                         const Describer& describer) {
  require(classes >= 0 && classes <= kLongestSide, "classes");
  gemm::Tail tail{side_of(tile, "tile", 0), static_cast<int32_t>(classes)};
  require(tile->size(1) == tail.pitch(), "tile");
  tail.bytes = aligned_matrix<uint8_t>(describer, tile, "tile", tail.rows, tail.pitch());
  tail.exponents = aligned_matrix<float>(describer, exponents, "exponents", tail.class_tiles(),
                                         tail.padded_rows());
  return tail;
}

gemm::TailRow* describe_tail_rows(const MaybeTensor& tail_rows, int64_t rows,
                                  const Describer& describer) {
  float* values = describer.typed<float>(given(tail_rows, "tail_rows"), "tail_rows", 2 * rows);
  require(reinterpret_cast<uintptr_t>(values) % sizeof(gemm::TailRow) == 0, "tail_rows");
  return reinterpret_cast<gemm::TailRow*>(values);
}

gemm::WeightOperand describe(const WeightConversionCall& call) {
  const Describer describer(given(call.linear_weight, "linear_weight"), 1);
  gemm::WeightOperand weight;
  weight.length = side_of(call.linear_weight, "linear_weight", 0);
  weight.hidden = describer.classes();
  require(weight.length > 0 && weight.hidden > 0, "linear_weight");
  weight.matrix = aligned_matrix<const BFloat16>(describer, call.linear_weight, "linear_weight",
                                                 weight.length, weight.hidden);
  lay_out(weight, call.converted, "converted", describer);
  return weight;
}

gemm::InputProduct describe(const InputProductCall& call) {
  const Describer describer(given(call.sums, "sums"), 1);
  auto product = describe_product<gemm::InputProduct>(call, describer);
  product.weight.length = product.tail.classes;
  product.weight.hidden = product.hidden;
  lay_out(product.weight, call.converted, "converted", describer);
  return product;
}

gemm::WeightProduct describe(const WeightProductCall& call) {
  const Describer describer(given(call.sums, "sums"), 1);
  auto product = describe_product<gemm::WeightProduct>(call, describer);
  const int32_t rows = product.tail.rows;
  product.input.matrix =
      aligned_matrix<const BFloat16>(describer, call.input, "input", rows, product.hidden);
  product.row_scales = describe_row_scales(call.row_scales, rows, describer);
  return product;
}

gemm::BiasProduct describe(const BiasProductCall& call) {
  const Describer describer(given(call.sums, "sums"), 1);
  const gemm::Tail tail = describe_whole_tail(call, describer);
  const int32_t columns = describer.classes();
  return {tail, describe_row_scales(call.row_scales, tail.rows, describer),
          describer.typed<float>(call.sums, "sums", int64_t{tail.classes} * columns), columns};
}

}  // namespace xent::binding
