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
#include "cpu/one_thread.h"
#include "cpu/run.h"
#include "cuda/gemm/run.h"
#include "cuda/host/run.h"
#include "cuda/kernels/ids.h"
#include "cuda/kernels/prescale.h"

namespace xent::binding {
namespace {

void parallel_for(int64_t count, void (*work)(int64_t, int64_t, void*), void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, work, context));
}

void run_on_cpu(const Problem& problem) {
  const auto set = forced_instruction_set.get().value_or(cpu::instruction_sets().back());
  if (const auto bad = cpu::run(problem, parallel_for, set)) throw bad_label_error(*bad);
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

void run_on_gpu(const PrescaleProblem& problem, int32_t device) {
  cuda::choose_prescale(problem, current_stream(device));
}
#else
template <class AnyProblem>
void run_on_gpu(const AnyProblem& /*problem*/, int32_t /*device*/,
                const void* /*kernels*/ = nullptr) {
  throw std::runtime_error("softmax_xent was built without its CUDA kernels");
}
#endif

void run_on_cpu(const gemm::GemmProblem& problem) { cpu::run_gemm(problem); }
void run_on_cpu(const IdsProblem& problem) { cpu::run_ids(problem, parallel_for); }
void run_on_cpu(const PrescaleProblem& problem) { Prescale(problem).choose(cpu::OneThread{}); }

#ifdef XENT_WITH_GEMM
void run_on_gpu(const gemm::GemmProblem& problem, int32_t device) {
  last_gemm_plan.set(cuda::run_gemm(problem, device, current_stream(device), plan_overrides.get()));
}
#else
void run_on_gpu(const gemm::GemmProblem& /*problem*/, int32_t /*device*/) {
  throw std::runtime_error("softmax_xent was built without its GEMM for sm_90a");
}
#endif

template <class AnyProblem, class... Kernels>
void run_on_gpu_of(const Tensor& tensor, const AnyProblem& problem, Kernels... kernels) {
  const torch::stable::accelerator::DeviceGuard guard(tensor.get_device_index());
  run_on_gpu(problem, tensor.get_device_index(), kernels...);
}

template <class AnyProblem>
void run_on_device_of(const Tensor& tensor, const AnyProblem& problem) {
  tensor.is_cpu() ? run_on_cpu(problem) : run_on_gpu_of(tensor, problem);
}

}  // namespace

void run(const Settings& settings, const Call& call) {
  if (call.factors) {
    return run_on_device_of(given(call.output, "output"), describe_prescale(settings, call));
  }
  const Tensor& input = given(call.input, "input");
  if (call.ids) return run_on_device_of(input, describe_ids(settings, call));
  if (call.linear_weight) return run_on_device_of(input, describe_gemm(settings, call));
  if (settings.function == Function::kUser) {
    require(settings.user_kernels && !input.is_cpu(), "input");
    return run_on_gpu_of(input, describe(settings, call), &*settings.user_kernels);
  }
  run_on_device_of(input, describe(settings, call));
}

void round_sums(const Tensor& sums, const Tensor& scales, const std::optional<Tensor>& places,
                const Tensor& result) {
  run_on_gpu_of(sums, describe_rounding(sums, scales, places, result));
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
