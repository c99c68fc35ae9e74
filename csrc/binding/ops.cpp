// The operators. Python allocates every tensor, since an out-of-memory error raised inside the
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

// An argument that is not a tensor costs torch a fifth of a microsecond to parse, so the small ones
// travel as the hexadecimal digits of one, in the order of _kernels.py.
class Digits {
 public:
  explicit Digits(int64_t digits) : rest_(digits) {}

  template <class Enum>
  Enum take(Enum last, Enum first = {}) {
    const int64_t digit = rest_ & 0xf;
    if (digit < static_cast<int64_t>(first) || digit > static_cast<int64_t>(last)) {
      throw std::invalid_argument("softmax_xent: an operator's choices are out of range");
    }
    rest_ >>= 4;
    return static_cast<Enum>(digit);
  }

  int64_t rest() const { return rest_; }

 private:
  int64_t rest_;
};

void run_beside(const Tensor& input, const Problem& problem) {
  if (input.is_cpu()) {
    run_on_cpu(problem);
  } else {
    run_on_gpu(problem, input.get_device_index());
  }
}

void run(const Tensors& tensors, int64_t choices, int64_t ignore_index, double smoothing,
         Problem problem = {}) {
  Digits digits(choices);
  problem.pass = digits.take(Pass::kGradientUnlessGuessed);
  problem.derivative = digits.take(Derivative::kWeightPerRow);
  problem.accumulate = digits.take(true);
  problem.from_logits = digits.take(true);
  problem.reduction = digits.take(Reduction::kSum);
  problem.extras.keeps_stats = digits.take(true);
  problem.ignore_index = ignore_index;
  problem.smoothing = smoothing;
  describe(tensors, digits.rest(), problem);
  run_beside(tensors.input, problem);
}

using MaybeTensor = std::optional<Tensor>;

const Tensor* given(const MaybeTensor& tensor) { return tensor ? &*tensor : nullptr; }

void forward(const Tensor& input, const Tensor& target, const Tensor& state, const Tensor& loss,
             const MaybeTensor& output, int64_t choices, int64_t ignore_index, double smoothing,
             const MaybeTensor& weight, const MaybeTensor& normalizer, const MaybeTensor& scale) {
  run({input, target, state, given(weight), given(normalizer), given(scale), &loss, given(output)},
      choices, ignore_index, smoothing);
}

void backward(const Tensor& input, const Tensor& target, const Tensor& state,
              const Tensor& upstream, const Tensor& output, int64_t choices, int64_t ignore_index,
              double smoothing, const MaybeTensor& weight) {
  run({input, target, state, given(weight), nullptr, &upstream, nullptr, &output}, choices,
      ignore_index, smoothing);
}

// Any pass with any options. The two above spare a plain call the parsing of all these.
void walk(const Tensor& input, const Tensor& target, const Tensor& state, int64_t choices,
          int64_t ignore_index, double smoothing, double logit_scale, double softcap, double z_loss,
          const MaybeTensor& weight, const MaybeTensor& sample_weight, const MaybeTensor& upstream,
          const MaybeTensor& output, const MaybeTensor& loss, const MaybeTensor& normalizer,
          const MaybeTensor& bare_loss, const MaybeTensor& logsumexp, const MaybeTensor& entropy,
          const MaybeTensor& argmax, const MaybeTensor& logsumexp_upstream,
          const MaybeTensor& entropy_upstream, const MaybeTensor& carries,
          const MaybeTensor& other_carries, int64_t first_class, int64_t all_classes) {
  if (first_class < 0 || first_class > all_classes || all_classes > kMaxClasses) {
    throw std::invalid_argument("softmax_xent: an operator's slice is out of range");
  }
  Problem problem;
  problem.all_classes = static_cast<int32_t>(all_classes);
  problem.extras.first_class = static_cast<int32_t>(first_class);
  problem.extras.set_transform(logit_scale, softcap);
  problem.extras.z_loss = z_loss;
  const RowTensors rows{given(sample_weight),    given(logsumexp_upstream),
                        given(entropy_upstream), given(bare_loss),
                        given(logsumexp),        given(entropy),
                        given(argmax),           given(carries),
                        given(other_carries)};
  run({input, target, state, given(weight), given(normalizer), given(upstream), given(loss),
       given(output), rows},
      choices, ignore_index, smoothing, problem);
}

void walk_softmax(const Tensor& input, const Tensor& output, int64_t choices,
                  const MaybeTensor& upstream) {
  Digits digits(choices);
  Problem problem;
  problem.function = digits.take(Function::kLogSoftmaxBackward, Function::kLogsumexp);
  describe_softmax(input, output, given(upstream), digits.rest(), problem);
  run_beside(input, problem);
}

void walk_points(const Tensor& input, const Tensor& target, const Tensor& state, int64_t choices,
                 double margin, double ignored, const MaybeTensor& weight,
                 const MaybeTensor& pos_weight, const MaybeTensor& normalizer,
                 const MaybeTensor& upstream, const MaybeTensor& loss, const MaybeTensor& output) {
  Digits digits(choices);
  Problem problem;
  problem.function = digits.take(Function::kCount, Function::kBinary);
  problem.pass = digits.take(Pass::kGradientUnlessGuessed);
  problem.reduction = digits.take(Reduction::kSum);
  problem.pointwise.margin = margin;
  problem.pointwise.ignored = ignored;
  describe_points({input, target, state, given(weight), given(normalizer), given(upstream),
                   given(loss), given(output)},
                  given(pos_weight), problem);
  run_beside(input, problem);
}

template <class Library>
void implement(Library& library) {
  library.impl("forward", TORCH_BOX(&forward));
  library.impl("backward", TORCH_BOX(&backward));
  library.impl("walk", TORCH_BOX(&walk));
  library.impl("walk_softmax", TORCH_BOX(&walk_softmax));
  library.impl("walk_points", TORCH_BOX(&walk_points));
}

}  // namespace

STABLE_TORCH_LIBRARY(softmax_xent, library) {
  library.def(
      "forward(Tensor input, Tensor target, Tensor(a!) state, Tensor(b!) loss, Tensor(c!)? output, "
      "int choices, int ignore_index, float smoothing, Tensor? weight=None, Tensor? "
      "normalizer=None, "
      "Tensor? scale=None) -> ()");
  library.def(
      "backward(Tensor input, Tensor target, Tensor(a!) state, Tensor upstream, Tensor(b!) output, "
      "int choices, int ignore_index, float smoothing, Tensor? weight=None) -> ()");
  library.def(
      "walk(Tensor input, Tensor target, Tensor(a!) state, int choices, int ignore_index, "
      "float smoothing, float logit_scale, float softcap, float z_loss, Tensor? weight, "
      "Tensor? sample_weight, Tensor? upstream, Tensor(b!)? output, Tensor(c!)? loss, "
      "Tensor? normalizer, Tensor(d!)? bare_loss, Tensor(e!)? logsumexp, Tensor(f!)? entropy, "
      "Tensor(g!)? argmax, Tensor? logsumexp_upstream, Tensor? entropy_upstream, "
      "Tensor(h!)? carries, Tensor? other_carries, int first_class, int all_classes) -> ()");
  library.def(
      "walk_softmax(Tensor input, Tensor(a!) output, int choices, Tensor? upstream=None) -> ()");
  library.def(
      "walk_points(Tensor input, Tensor target, Tensor(a!) state, int choices, float margin, "
      "float ignored, Tensor? weight, Tensor? pos_weight, Tensor? normalizer, Tensor? upstream, "
      "Tensor(b!)? loss, Tensor(c!)? output) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(softmax_xent, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(softmax_xent, CUDA, library) { implement(library); }

}  // namespace xent::binding
