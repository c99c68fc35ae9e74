#include "binding/describe.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/slice.h"

namespace xent::binding {
namespace {

using torch::headeronly::ScalarType;

void require(bool condition, const char* argument) {
  if (condition) return;
  throw std::invalid_argument(std::string("softmax_xent: an operator's ") + argument +
                              " has the wrong shape, dtype or device");
}

// FSDP frees a tensor by resizing its storage, which leaves the sizes and strides as they were.
void require_storage(const Tensor& tensor, const char* name, DType dtype) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  int64_t end = tensor.storage_offset() + 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 0) return;
    end += (sizes[axis] - 1) * strides[axis];
  }
  const int64_t needed = end * size_of(dtype);
  int64_t held = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &held));
  if (held >= needed) return;
  throw std::runtime_error(std::string(name) + " needs " + std::to_string(needed) +
                           " bytes of storage, but has " + std::to_string(held) +
                           ": it has been freed or shrunk");
}

DType dtype_of(const Tensor& tensor, const char* name) {
  switch (tensor.scalar_type()) {
    case ScalarType::Half: return DType::kFloat16;
    case ScalarType::BFloat16: return DType::kBFloat16;
    case ScalarType::Float: return DType::kFloat32;
    case ScalarType::Double: return DType::kFloat64;
    case ScalarType::Char: return DType::kInt8;
    case ScalarType::Short: return DType::kInt16;
    case ScalarType::Int: return DType::kInt32;
    case ScalarType::Long: return DType::kInt64;
    case ScalarType::Bool:
    case ScalarType::Byte: return DType::kUInt8;
    case ScalarType::UInt16: return DType::kUInt16;
    case ScalarType::UInt32: return DType::kUInt32;
    case ScalarType::UInt64: return DType::kUInt64;
    default: require(false, name); return {};
  }
}

// Asking for a pointer to write through would copy a copy-on-write tensor, so only outputs do.
AnyArray array_of(const Tensor& tensor, const char* name, bool written) {
  const DType dtype = dtype_of(tensor, name);
  require_storage(tensor, name, dtype);
  return {written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr()), dtype};
}

class Describer {
 public:
  // Without a class axis, each element is a row.
  explicit Describer(const Tensor& input)
      : sizes_(input.sizes()), class_axis_(sizes_.size()), device_(input.get_device_index()) {
    size_axes(sizes_.size());
  }

  Describer(const Tensor& input, int64_t class_axis)
      : sizes_(input.sizes()),
        class_axis_(static_cast<size_t>(class_axis)),
        device_(input.get_device_index()) {
    require(class_axis_ < sizes_.size() && sizes_[class_axis_] <= kMaxClasses, "input");
    size_axes(sizes_.size() - 1);
  }

  int32_t classes() const {
    return has_class_axis() ? static_cast<int32_t>(sizes_[class_axis_]) : 1;
  }

  int64_t rows() const {
    int64_t rows = 1;
    for (const Axis& axis : axes_) rows *= axis.size;
    return rows;
  }

  AnyArray array(const Tensor& tensor, const char* name, bool written) const {
    require(tensor.get_device_index() == device_, name);
    return array_of(tensor, name, written);
  }

  // Of the input's shape.
  Operand per_class(const Tensor& tensor, const char* name, int64_t Offsets::* field,
                    bool written = false) {
    const auto sizes = tensor.sizes();
    const auto strides = tensor.strides();
    require(std::equal(sizes.begin(), sizes.end(), sizes_.begin(), sizes_.end()), name);
    for (size_t axis = 0; axis < axes_.size(); ++axis) {
      axes_[axis].strides.*field = strides[in_input(axis)];
    }
    int64_t extent = 1;
    for (size_t axis = 0; axis < sizes.size(); ++axis) extent += (sizes[axis] - 1) * strides[axis];
    const Operand operand{array(tensor, name, written), classes() > 1 ? strides[class_axis_] : 1,
                          tensor.numel() > 0 ? extent : 0};
    require(is_floating(operand.dtype), name);
    return operand;
  }

  // Of the input's shape without its class axis.
  AnyArray per_row(const Tensor& tensor, const char* name, int64_t Offsets::* field) {
    const auto sizes = tensor.sizes();
    const auto strides = tensor.strides();
    require(sizes.size() == axes_.size(), name);
    for (size_t axis = 0; axis < axes_.size(); ++axis) {
      require(sizes[axis] == axes_[axis].size, name);
      axes_[axis].strides.*field = strides[axis];
    }
    return array(tensor, name, false);
  }

  // A number on the CPU may stand beside tensors on a GPU.
  Number number(const Tensor& tensor, const char* name) const {
    require(tensor.numel() == 1 && is_floating(dtype_of(tensor, name)), name);
    if (!tensor.is_cpu()) return {array(tensor, name, false)};
    return {{}, read<double>(array_of(tensor, name, false), 0)};
  }

  AnyArray flat(const Tensor& tensor, const char* name, int64_t length, bool written) const {
    require(tensor.numel() >= length && tensor.is_contiguous(), name);
    return array(tensor, name, written);
  }

  RowLayout layout() {
    int64_t position = 1;
    for (auto axis = axes_.rbegin(); has_class_axis() && axis != axes_.rend(); ++axis) {
      axis->strides.position = position;
      position *= axis->size;
    }
    return make_row_layout(axes_.data(), static_cast<int>(axes_.size()));
  }

 private:
  bool has_class_axis() const { return class_axis_ < sizes_.size(); }

  void size_axes(size_t count) {
    axes_.resize(count);
    for (size_t axis = 0; axis < count; ++axis) axes_[axis].size = sizes_[in_input(axis)];
  }

  size_t in_input(size_t row_axis) const { return row_axis + (row_axis >= class_axis_ ? 1 : 0); }

  torch::headeronly::IntHeaderOnlyArrayRef sizes_;
  size_t class_axis_;
  int32_t device_;
  std::vector<Axis> axes_;
};

void describe_logits(const Tensor& input, Describer& describer, Problem& problem) {
  problem.rows = describer.rows();
  problem.classes = describer.classes();
  problem.all_classes = std::max(problem.all_classes, problem.classes);
  problem.logits = describer.per_class(input, "input", &Offsets::logits);
}

void describe_loss(const Tensor& loss, const Describer& describer, Problem& problem) {
  problem.loss = describer.flat(loss, "loss", problem.sums_loss() ? 1 : problem.rows, true);
  require(is_floating(problem.loss.dtype), "loss");
}

void describe_output(const Tensor& output, Describer& describer, Problem& problem) {
  problem.output = describer.per_class(output, "output", &Offsets::output, true);
  require(problem.derivative != Derivative::kLogits || problem.output.dtype == problem.logits.dtype,
          "output");
}

void describe_upstream(const Tensor& upstream, Describer& describer, Problem& problem) {
  if (problem.pass == Pass::kGradient && upstream.dim() > 0) {
    problem.upstream.array = describer.per_row(upstream, "upstream", &Offsets::upstream);
    require(is_floating(problem.upstream.array.dtype), "upstream");
  } else {
    problem.upstream = describer.number(upstream, "upstream");
  }
}

void describe_state(const Tensor& tensor, const Describer& describer, Problem& problem) {
  // A plain backward pass reads only the mean's factor, which comes first.
  const int64_t factors = problem.reduction == Reduction::kMean ? 1 : 0;
  const int64_t room = problem.pass == Pass::kGradient ? factors : state_doubles(problem.rows);
  const AnyArray state = describer.flat(tensor, "state", room, true);
  require(state.dtype == DType::kFloat64, "state");
  problem.state = state.as<State>();
}

void describe_rows(const RowTensors& tensors, const Describer& describer, Problem& problem) {
  const auto data = [&](const Tensor* tensor, const char* name, bool written, DType dtype,
                        int64_t each = 1) -> void* {
    if (tensor == nullptr) return nullptr;
    const AnyArray array = describer.flat(*tensor, name, problem.rows * each, written);
    require(array.dtype == dtype, name);
    return array.data;
  };
  const DType wide = accumulator_of(problem.logits.dtype);
  const bool has_stats = tensors.argmax != nullptr;
  require(has_stats == (tensors.logsumexp != nullptr) && has_stats == (tensors.entropy != nullptr),
          "argmax");
  problem.extras.rows = {
      data(tensors.sample_weight, "sample_weight", false, wide),
      data(tensors.logsumexp_upstream, "logsumexp_upstream", false, wide),
      data(tensors.entropy_upstream, "entropy_upstream", false, wide),
      data(tensors.bare_loss, "bare_loss", true, wide),
      data(tensors.logsumexp, "logsumexp", true, wide),
      data(tensors.entropy, "entropy", true, wide),
      static_cast<int64_t*>(data(tensors.argmax, "argmax", true, DType::kInt64))};
  problem.extras.carries = data(tensors.carries, "carries", true, wide, kCarryValues);
  if (tensors.other_carries != nullptr && problem.rows > 0) {
    const int64_t slices = tensors.other_carries->numel() / (problem.rows * kCarryValues);
    problem.extras.other_slices = static_cast<int32_t>(slices);
    problem.extras.other_carries =
        data(tensors.other_carries, "other_carries", false, wide, slices * kCarryValues);
  }
}

}  // namespace

void describe(const Tensors& tensors, int64_t class_axis, Problem& problem) {
  Describer describer(tensors.input, class_axis);
  describe_logits(tensors.input, describer, problem);
  require(problem.extras.first_class <= problem.all_classes - problem.classes, "first_class");
  require(!problem.is_slice() || problem.pass == Pass::kLoss || problem.pass == Pass::kGradient,
          "all_classes");
  problem.target = is_floating(dtype_of(tensors.target, "target"))
                       ? describer.per_class(tensors.target, "target", &Offsets::target)
                       : Operand{describer.per_row(tensors.target, "target", &Offsets::target)};

  if (tensors.weight) {
    const AnyArray weight = describer.flat(*tensors.weight, "weight", problem.all_classes, false);
    require(weight.dtype == accumulator_of(problem.logits.dtype), "weight");
    problem.weight = weight.data;
  }
  problem.has_normalizer = tensors.normalizer != nullptr;
  if (tensors.normalizer) problem.normalizer = describer.number(*tensors.normalizer, "normalizer");
  if (tensors.upstream) describe_upstream(*tensors.upstream, describer, problem);
  require(problem.computes_loss() == (tensors.loss != nullptr), "loss");
  if (tensors.loss) describe_loss(*tensors.loss, describer, problem);
  if (tensors.output) describe_output(*tensors.output, describer, problem);
  describe_state(tensors.state, describer, problem);
  describe_rows(tensors.rows, describer, problem);
  problem.layout = describer.layout();
}

void describe_points(const Tensors& tensors, const Tensor* pos_weight, Problem& problem) {
  Describer describer(tensors.input);
  describe_logits(tensors.input, describer, problem);
  problem.target = Operand{describer.per_row(tensors.target, "target", &Offsets::target)};
  if (tensors.weight) {
    problem.pointwise.weight = describer.per_row(*tensors.weight, "weight", &Offsets::upstream);
  }
  if (pos_weight) {
    problem.pointwise.pos_weight = describer.per_row(*pos_weight, "pos_weight", &Offsets::position);
  }
  // With a normalizer, no step mistakes an integer target for labels to be counted.
  problem.has_normalizer = problem.reduction == Reduction::kMean;
  problem.normalizer = tensors.normalizer ? describer.number(*tensors.normalizer, "normalizer")
                                          : Number{{}, static_cast<double>(problem.rows)};
  if (tensors.upstream) problem.upstream = describer.number(*tensors.upstream, "upstream");

  require(problem.computes_loss() == (tensors.loss != nullptr), "loss");
  require(problem.reduction != Reduction::kNone || problem.pass == Pass::kLoss, "choices");
  require(problem.computes_loss() || tensors.output, "output");
  if (problem.sums_loss()) {
    describe_loss(*tensors.loss, describer, problem);
  } else if (tensors.loss) {
    problem.loss = describer.per_class(*tensors.loss, "loss", &Offsets::output, true);
  }
  if (tensors.output) describe_output(*tensors.output, describer, problem);
  describe_state(tensors.state, describer, problem);
  problem.layout = describer.layout();
}

void describe_softmax(const Tensor& input, const Tensor& output, const Tensor* upstream,
                      int64_t class_axis, Problem& problem) {
  Describer describer(input, class_axis);
  describe_logits(input, describer, problem);
  const bool by_row = problem.function == Function::kLogsumexp;
  require(by_row || problem.has_dense_target() == (upstream != nullptr), "upstream");
  problem.pass = by_row && !upstream ? Pass::kLoss : Pass::kGradient;
  problem.reduction = by_row ? Reduction::kNone : Reduction::kSum;
  if (problem.has_dense_target()) {
    problem.target = describer.per_class(*upstream, "upstream", &Offsets::target);
    require(problem.target.dtype == problem.logits.dtype, "upstream");
  } else if (upstream) {
    describe_upstream(*upstream, describer, problem);
  }
  if (problem.computes_loss()) {
    describe_loss(output, describer, problem);
  } else {
    describe_output(output, describer, problem);
  }
  problem.layout = describer.layout();
}

}  // namespace xent::binding
