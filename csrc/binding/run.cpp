#include "binding/run.h"

#include <dlfcn.h>

#include <optional>
#include <stdexcept>

#include "binding/bad_label.h"
#include "binding/controls.h"
#include "binding/describe.h"
#include "binding/describer.h"
#include "cpu/gemm.h"
#include "cpu/ids.h"
#include "cpu/run.h"
#include "cpu/segments.h"
#include "cpu/sparse.h"
#include "cpu/tail_product.h"
#include "cpu/tile_steps.h"
#include "cuda/gemm/run.h"
#include "cuda/host/run.h"
#include "cuda/kernels/ids.h"
#include "cuda/kernels/segments.h"
#include "cuda/kernels/sparse.h"
#include "cuda/kernels/tile_steps.h"

namespace xent::binding {
namespace {

void parallel_for(int64_t count, void (*work)(int64_t, int64_t, void*), void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, work, context));
}

cpu::InstructionSet instruction_set() {
  return forced_instruction_set.get().value_or(cpu::instruction_sets().back());
}

void run_on_cpu(const Problem& problem) {
  if (const auto bad = cpu::run(problem, parallel_for, instruction_set()))
    throw bad_label_error(*bad);
}

#ifdef XENT_WITH_CUDA
// Looked up at run time, so that a build against a CPU-only torch serves a CUDA one too.
void* current_stream(int32_t device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto get = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (symbol == nullptr) throw std::runtime_error("softmax_xent needs torch built for CUDA");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get(device, &stream));
  return stream;
}

void run_on_gpu(const Problem& problem, int32_t device,
                const cuda::UserKernels* kernels = nullptr) {
  last_plan.set(cuda::run(problem, device, current_stream(device), plan_overrides.get(), kernels));
}

void run_on_gpu(const cuda::Rounding& rounding, int32_t device) {
  cuda::round_sums(rounding, current_stream(device));
}

void run_on_gpu(const IdsProblem& problem, int32_t device) {
  cuda::run_ids(problem, current_stream(device));
}

void run_on_gpu(const IdSoftmaxProblem& problem, int32_t device) {
  cuda::run_ids(problem, current_stream(device));
}

void run_on_gpu(const SegmentProblem& problem, int32_t device) {
  cuda::run_segments(problem, current_stream(device));
}

void run_on_gpu(const NarrowingProblem& problem, int32_t device) {
  cuda::narrow_gradient(problem, current_stream(device));
}

void run_on_gpu(const InputScaling& scaling, int32_t device) {
  cuda::scale_input(scaling, current_stream(device));
}

void run_on_gpu(const SparseLogits& problem, int32_t device) {
  cuda::multiply_sparse(problem, current_stream(device));
}

void run_on_gpu(const SparseInputGradient& problem, int32_t device) {
  cuda::multiply_sparse(problem, current_stream(device));
}

void run_on_gpu(const SparseWeightGradient& problem, int32_t device) {
  cuda::multiply_sparse(problem, current_stream(device));
}
#endif

#ifdef XENT_WITH_GEMM
void run_on_gpu(const gemm::GemmProblem& problem, int32_t device) {
  last_gemm_plan.set(cuda::run_gemm(problem, device, current_stream(device), plan_overrides.get()));
}

void run_on_gpu(const gemm::WeightOperand& weight, int32_t device) {
  cuda::convert_weight(weight, current_stream(device));
}

void run_on_gpu(const gemm::InputProduct& product, int32_t device) {
  cuda::multiply_tail(product, device, current_stream(device), plan_overrides.get());
}

void run_on_gpu(const gemm::WeightProduct& product, int32_t device) {
  cuda::multiply_tail(product, device, current_stream(device), plan_overrides.get());
}

void run_on_gpu(const gemm::BiasProduct& product, int32_t device) {
  cuda::multiply_tail(product, current_stream(device));
}
#else
template <class AnyProblem>
void run_on_gpu(const AnyProblem& /*problem*/, int32_t /*device*/,
                const void* /*kernels*/ = nullptr) {
  throw std::runtime_error("softmax_xent was built without the CUDA kernels that this call needs");
}
#endif

void run_on_cpu(const gemm::GemmProblem& problem) { cpu::run_gemm(problem); }
void run_on_cpu(const gemm::WeightOperand& weight) { cpu::convert_weight(weight); }
void run_on_cpu(const gemm::InputProduct& product) { cpu::multiply_tail(product); }
void run_on_cpu(const gemm::WeightProduct& product) { cpu::multiply_tail(product); }
void run_on_cpu(const gemm::BiasProduct& product) { cpu::multiply_tail(product); }
void run_on_cpu(const SparseLogits& problem) { cpu::multiply_sparse(problem, parallel_for); }
void run_on_cpu(const SparseInputGradient& problem) { cpu::multiply_sparse(problem, parallel_for); }
void run_on_cpu(const SparseWeightGradient& problem) {
  cpu::multiply_sparse(problem, parallel_for);
}
void run_on_cpu(const IdsProblem& problem) { cpu::run_ids(problem, parallel_for); }
void run_on_cpu(const IdSoftmaxProblem& problem) { cpu::run_ids(problem, parallel_for); }
void run_on_cpu(const SegmentProblem& problem) {
  cpu::run_segments(problem, parallel_for, instruction_set());
}
void run_on_cpu(const NarrowingProblem& problem) { cpu::narrow_gradient(problem, parallel_for); }
void run_on_cpu(const InputScaling& scaling) { cpu::scale_input(scaling); }

template <class AnyProblem, class... Kernels>
void run_on_gpu_of(const Tensor& tensor, const AnyProblem& problem, Kernels... kernels) {
  const torch::stable::accelerator::DeviceGuard guard(tensor.get_device_index());
  run_on_gpu(problem, tensor.get_device_index(), kernels...);
}

// `tensor` is one that `describe` requires.
template <class Call>
void run_on_device_of(const MaybeTensor& tensor, const Call& call) {
  const auto problem = describe(call);
  tensor->is_cpu() ? run_on_cpu(problem) : run_on_gpu_of(*tensor, problem);
}

}  // namespace

void run(const LossOnLogitsCall& call) { run_on_device_of(call.input, call); }
void run(const SoftmaxCall& call) { run_on_device_of(call.input, call); }
void run(const GemmForwardCall& call) { run_on_device_of(call.input, call); }
void run(const GemmBackwardCall& call) { run_on_device_of(call.input, call); }
void run(const GemmLogitsCall& call) { run_on_device_of(call.input, call); }
void run(const TailForwardCall& call) { run_on_device_of(call.input, call); }
void run(const TailBackwardCall& call) { run_on_device_of(call.input, call); }
void run(const WeightConversionCall& call) { run_on_device_of(call.linear_weight, call); }
void run(const InputProductCall& call) { run_on_device_of(call.sums, call); }
void run(const WeightProductCall& call) { run_on_device_of(call.sums, call); }
void run(const BiasProductCall& call) { run_on_device_of(call.sums, call); }
void run(const SparseLogitsCall& call) { run_on_device_of(call.input, call); }
void run(const SparseInputCall& call) { run_on_device_of(call.sums, call); }
void run(const SparseWeightCall& call) { run_on_device_of(call.sums, call); }
void run(const IdsCall& call) { run_on_device_of(call.input, call); }
void run(const IdSoftmaxCall& call) { run_on_device_of(call.input, call); }
void run(const SegmentCall& call) { run_on_device_of(call.input, call); }
void run(const NarrowingCall& call) { run_on_device_of(call.input, call); }
void run(const InputScalingCall& call) { run_on_device_of(call.result, call); }
void run(const RoundingCall& call) { run_on_gpu_of(given(call.sums, "sums"), describe(call)); }

void run(const PointwiseCall& call) {
  const Settings& settings = given(call.settings);
  if (settings.function != Function::kUser) return run_on_device_of(call.input, call);
  require(settings.user_kernels && !given(call.input, "input").is_cpu(), "input");
  run_on_gpu_of(*call.input, describe(call), &*settings.user_kernels);
}

cuda::UserKernels load_user_kernels([[maybe_unused]] const std::string& cubin,
                                    [[maybe_unused]] int32_t device) {
#ifdef XENT_WITH_CUDA
  const torch::stable::accelerator::DeviceGuard guard(device);
  return cuda::load_user_kernels(cubin);
#else
  throw std::runtime_error("softmax_xent was built without its CUDA kernels");
#endif
}

void raise_bad_label([[maybe_unused]] bool synchronize) {
#ifdef XENT_WITH_CUDA
  if (const auto bad = cuda::take_bad_label(synchronize, current_stream)) {
    throw bad_label_error(*bad, " This comes from an earlier call on the GPU, whose loss was NaN.");
  }
#endif
}

}  // namespace xent::binding
