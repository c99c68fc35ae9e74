// The one operator. Python allocates every tensor, since an out-of-memory error raised inside the
// stable ABI loses its type.
#include <dlfcn.h>

#include <optional>
#include <stdexcept>

#include "binding/bad_label.h"
#include "binding/controls.h"
#include "binding/describe.h"
#include "binding/stable_torch.h"
#include "cpu/run.h"
#include "cuda/run.h"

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

void run_on_gpu(const Problem& problem, int32_t device) {
  const torch::stable::accelerator::DeviceGuard guard(device);
  last_plan.set(cuda::run(problem, device, current_stream(device), plan_overrides.get()));
}
#else
void run_on_gpu(const Problem& /*problem*/, int32_t /*device*/) {
  throw std::runtime_error("softmax_xent was built without its CUDA kernels");
}
#endif

template <class Enum>
Enum to_enum(int64_t value, Enum last) {
  if (value < 0 || value > static_cast<int64_t>(last)) {
    throw std::invalid_argument("softmax_xent::run: an option is out of range");
  }
  return static_cast<Enum>(value);
}

void run(const Tensor& input, const Tensor& target, const std::optional<Tensor>& weight,
         const std::optional<Tensor>& normalizer, const std::optional<Tensor>& upstream,
         const std::optional<Tensor>& loss, const std::optional<Tensor>& output,
         const Tensor& state, int64_t pass, int64_t dim, int64_t ignore_index, double smoothing,
         int64_t reduction, bool from_logits, int64_t derivative, bool accumulate) {
  Problem problem;
  problem.pass = to_enum(pass, Pass::kGradientUnlessGuessed);
  problem.ignore_index = ignore_index;
  problem.smoothing = smoothing;
  problem.reduction = to_enum(reduction, Reduction::kSum);
  problem.from_logits = from_logits;
  problem.derivative = to_enum(derivative, Derivative::kWeightPerRow);
  problem.accumulate = accumulate;
  describe({input, target, weight, normalizer, upstream, loss, output, state}, dim, problem);
  if (input.is_cpu()) {
    run_on_cpu(problem);
  } else {
    run_on_gpu(problem, input.get_device_index());
  }
}

}  // namespace

STABLE_TORCH_LIBRARY(softmax_xent, library) {
  library.def(
      "run(Tensor input, Tensor target, Tensor? weight, Tensor? normalizer, Tensor? upstream, "
      "Tensor(a!)? loss, Tensor(b!)? output, Tensor(c!) state, int which_pass, int dim, "
      "int ignore_index, float smoothing, int reduction, bool from_logits, int derivative=0, "
      "bool accumulate=False) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(softmax_xent, CPU, library) { library.impl("run", TORCH_BOX(&run)); }

STABLE_TORCH_LIBRARY_IMPL(softmax_xent, CUDA, library) { library.impl("run", TORCH_BOX(&run)); }

}  // namespace xent::binding
