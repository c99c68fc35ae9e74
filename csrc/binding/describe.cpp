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
    case ScalarType::Byte: return DType::kUInt8;
    case ScalarType::UInt16: return DType::kUInt16;
    case ScalarType::UInt32: return DType::kUInt32;
    case ScalarType::UInt64: return DType::kUInt64;
    default: require(false, name); return {};
  }
}

class Describer {
 public:
  Describer(const Tensor& input, int64_t class_axis)
      : sizes_(input.sizes()),
        class_axis_(static_cast<size_t>(class_axis)),
        device_(input.get_device_index()) {
    require(class_axis_ < sizes_.size() && sizes_[class_axis_] <= kMaxClasses, "input");
    axes_.resize(sizes_.size() - 1);
    for (size_t axis = 0; axis < axes_.size(); ++axis) axes_[axis].size = sizes_[in_input(axis)];
  }

  int32_t classes() const { return static_cast<int32_t>(sizes_[class_axis_]); }

  int64_t rows() const {
    int64_t rows = 1;
    for (const Axis& axis : axes_) rows *= axis.size;
    return rows;
  }

  // Asking for a pointer to write through would copy a copy-on-write tensor, so only outputs do.
  AnyArray array(const Tensor& tensor, const char* name, bool written) const {
    require(tensor.get_device_index() == device_, name);
    return {written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr()),
            dtype_of(tensor, name)};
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
    const AnyArray host{const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor, name)};
    return {{}, read<double>(host, 0)};
  }

  AnyArray flat(const Tensor& tensor, const char* name, int64_t length, bool written) const {
    require(tensor.numel() >= length && tensor.is_contiguous(), name);
    return array(tensor, name, written);
  }

  RowLayout layout() {
    int64_t position = 1;
    for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
      axis->strides.position = position;
      position *= axis->size;
    }
    return make_row_layout(axes_.data(), static_cast<int>(axes_.size()));
  }

 private:
  size_t in_input(size_t row_axis) const { return row_axis + (row_axis >= class_axis_ ? 1 : 0); }

  torch::headeronly::IntHeaderOnlyArrayRef sizes_;
  size_t class_axis_;
  int32_t device_;
  std::vector<Axis> axes_;
};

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
  problem.rows = describer.rows();
  problem.classes = describer.classes();
  problem.all_classes = std::max(problem.all_classes, problem.classes);
  require(problem.extras.first_class <= problem.all_classes - problem.classes, "first_class");
  require(!problem.is_slice() || problem.pass == Pass::kLoss || problem.pass == Pass::kGradient,
          "all_classes");
  problem.logits = describer.per_class(tensors.input, "input", &Offsets::logits);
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
  if (tensors.upstream && problem.pass == Pass::kGradient && tensors.upstream->dim() > 0) {
    problem.upstream.array = describer.per_row(*tensors.upstream, "upstream", &Offsets::upstream);
    require(is_floating(problem.upstream.array.dtype), "upstream");
  } else if (tensors.upstream) {
    problem.upstream = describer.number(*tensors.upstream, "upstream");
  }

  require(problem.computes_loss() == (tensors.loss != nullptr), "loss");
  if (tensors.loss) {
    const int64_t length = problem.sums_loss() ? 1 : problem.rows;
    problem.loss = describer.flat(*tensors.loss, "loss", length, true);
    require(is_floating(problem.loss.dtype), "loss");
  }
  if (tensors.output) {
    problem.output = describer.per_class(*tensors.output, "output", &Offsets::output, true);
    require(
        problem.derivative != Derivative::kLogits || problem.output.dtype == problem.logits.dtype,
        "output");
  }
  // A plain backward pass reads only the mean's factor, which comes first.
  const int64_t factors = problem.reduction == Reduction::kMean ? 1 : 0;
  const int64_t room = problem.pass == Pass::kGradient ? factors : state_doubles(problem.rows);
  const AnyArray state = describer.flat(tensors.state, "state", room, true);
  require(state.dtype == DType::kFloat64, "state");
  problem.state = state.as<State>();
  describe_rows(tensors.rows, describer, problem);
  problem.layout = describer.layout();
}

}  // namespace xent::binding
