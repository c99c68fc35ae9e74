// Turns the tail's products into launches.
#include "cuda/gemm/fp8_loops.cuh"
#include "cuda/gemm/fp8_operands.cuh"
#include "cuda/gemm/run.h"
#include "cuda/gemm/tensor_map.cuh"
#include "cuda/host/runtime.cuh"

namespace xent::cuda {
namespace {

// The product has `rows` before they are put in order, and sums over the operand's pitch.
template <class Loop>
void launch_gemm(const typename Loop::Product& product, const gemm::Fp8Operand& operand, int rows,
                 int device, cudaStream_t stream, const Overrides& overrides) {
  static_assert(gemm::kFp8Depth == kBoxBytes && gemm::kFp8Depth == kGemmRows);
  const gemm::Tail& tail = product.tail;
  const int row_tiles = ceil_div(rows, gemm::kTileRows), steps = operand.pitch / gemm::kFp8Depth;
  const bool may_split = product.sums.dtype == DType::kFloat32;
  const ProductPlan plan = make_product_plan(
      int64_t{row_tiles} * operand.column_tiles(), steps, may_split ? Loop::kLeastSteps : steps,
      attribute(cudaDevAttrMultiProcessorCount, device), overrides);
  // The driver's own functions need a current context, which autograd's threads may not have yet.
  check(cudaSetDevice(device), "select the device");
  Fp8Job<typename Loop::Product> job{
      tensor_map(tail.bytes, tail.rows, tail.places(), kGemmRows, tail.pitch()),
      tensor_map(operand.bytes, operand.rows(), operand.pitch, gemm::kTileColumns / kGemmCluster),
      product,
      {row_tiles, operand.column_tiles(), plan.group},
      plan.splits,
      steps,
      plan.steps_in_split};
  check(cudaMemsetAsync(product.schedule, 0, product.schedule_words() * sizeof(int32_t), stream),
        "clear a schedule");
  const auto* kernel = reinterpret_cast<const void*>(fp8_gemm<Loop>);
  allow_shared_memory(kernel, device, sizeof(Fp8Shared));
  void* argument = &job;
  check(cudaLaunchKernel(kernel, plan.clusters * kGemmCluster, kGemmThreads, &argument,
                         sizeof(Fp8Shared), stream),
        "launch a kernel");
}

unsigned transposing_blocks(const gemm::Fp8Operand& operand) {
  return ceil_div(operand.pitch, gemm::kTileClasses) * operand.column_tiles();
}

}  // namespace

void convert_weight(const gemm::WeightOperand& weight, void* stream) {
  launch_with(weight, transpose_weight, transposing_blocks(weight), kTransposingWarps * kWarpSize,
              stream);
}

void multiply_tail(const gemm::InputProduct& product, int device, void* stream,
                   const Overrides& overrides) {
  launch_gemm<InputLoop>(product, product.weight, product.tail.rows, device,
                         static_cast<cudaStream_t>(stream), overrides);
}

void multiply_tail(const gemm::WeightProduct& product, int device, void* stream,
                   const Overrides& overrides) {
  const auto on_warps = [&](void (*kernel)(gemm::WeightProduct), int64_t warps) {
    launch_with(product, kernel, ceil_div<int64_t>(warps, kRowsPerBlock), kRowKernelThreads,
                stream);
  };
  on_warps(scale_tokens, product.tail.rows);
  on_warps(choose_biases, int64_t{product.tail.class_tiles()} * product.chunks());
  launch_with(product, transpose_input, transposing_blocks(product.input),
              kTransposingWarps * kWarpSize, stream);
  launch_gemm<WeightLoop>(product, product.input, product.tail.places(), device,
                          static_cast<cudaStream_t>(stream), overrides);
}

void multiply_tail(const gemm::BiasProduct& product, void* stream) {
  launch_with(product, sum_tail_over_tokens, product.tail.class_tiles(),
              kBiasRows * kBiasThreadsInRow, stream);
}

}  // namespace xent::cuda
