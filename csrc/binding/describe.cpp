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
  throw std::invalid_argument(std::string("softmax_xent: a kernel's ") + argument +
                              " has the wrong shape, dtype or device");
}

const Tensor& given(const std::optional<Tensor>& tensor, const char* name) {
  require(tensor.has_value(), name);
  return *tensor;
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

// Only outputs ask for a mutable pointer, since asking copies a copy-on-write tensor.
AnyArray array_of(const Tensor& tensor, const char* name, bool written) {
  const DType dtype = dtype_of(tensor, name);
  require_storage(tensor, name, dtype);
  return {written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr()), dtype};
}

// Collects the strides of every tensor of a call along the input's row axes.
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

  // Describes a tensor with the input's shape, and notes its strides in `field`.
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

  // Describes a tensor with one value for each row: the input's shape without its class axis.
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

  // Describes a tensor of one element, which may be on the CPU while the others are on a GPU.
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
  // A pass of kGradient reads only the mean's factor, which is the state's first value.
  const int64_t factors = problem.reduction == Reduction::kMean ? 1 : 0;
  const int64_t room = problem.pass == Pass::kGradient ? factors : state_doubles(problem.rows);
  const AnyArray state = describer.flat(tensor, "state", room, true);
  require(state.dtype == DType::kFloat64, "state");
  problem.state = state.as<State>();
}

void describe_rows(const Call& call, const Describer& describer, Problem& problem) {
  const auto data = [&](const std::optional<Tensor>& tensor, const char* name, bool written,
                        DType dtype, int64_t per_row = 1) -> void* {
    if (!tensor) return nullptr;
    const AnyArray array = describer.flat(*tensor, name, problem.rows * per_row, written);
    require(array.dtype == dtype, name);
    return array.data;
  };
  const DType wide = accumulator_of(problem.logits.dtype);
  const bool has_stats = call.argmax.has_value();
  require(has_stats == call.logsumexp.has_value() && has_stats == call.entropy.has_value(),
          "argmax");
  Extras& extras = problem.extras;
  extras.rows = {data(call.sample_weight, "sample_weight", false, wide),
                 data(call.logsumexp_upstream, "logsumexp_upstream", false, wide),
                 data(call.entropy_upstream, "entropy_upstream", false, wide),
                 data(call.bare_loss, "bare_loss", true, wide),
                 data(call.logsumexp, "logsumexp", true, wide),
                 data(call.entropy, "entropy", true, wide),
                 static_cast<int64_t*>(data(call.argmax, "argmax", true, DType::kInt64))};
  extras.slice_records = data(call.slice_records, "slice_records", true, wide, kSliceRecordValues);
  if (call.other_slice_records && problem.rows > 0) {
    const int64_t slices = call.other_slice_records->numel() / (problem.rows * kSliceRecordValues);
    extras.other_slices = static_cast<int32_t>(slices);
    extras.other_slice_records = data(call.other_slice_records, "other_slice_records", false, wide,
                                      slices * kSliceRecordValues);
  }
}

void describe_cross_entropy(const Settings& settings, const Call& call, Problem& problem) {
  require(call.first_class >= 0 && call.first_class <= call.all_classes &&
              call.all_classes <= kMaxClasses,
          "all_classes");
  problem.all_classes = static_cast<int32_t>(call.all_classes);
  problem.extras.first_class = static_cast<int32_t>(call.first_class);
  problem.derivative = call.derivative;
  problem.accumulate = call.accumulate;
  problem.ignore_index = settings.ignore_index;
  problem.smoothing = settings.smoothing;
  problem.from_logits = settings.from_logits;
  problem.extras.set_transform(settings.logit_scale, settings.softcap);
  problem.extras.z_loss = settings.z_loss;
  problem.extras.keeps_stats = settings.keeps_stats;

  Describer describer(given(call.input, "input"), settings.dim);
  describe_logits(*call.input, describer, problem);
  require(problem.extras.first_class <= problem.all_classes - problem.classes, "first_class");
  require(!problem.is_slice() || problem.pass == Pass::kLoss || problem.pass == Pass::kGradient,
          "all_classes");
  const Tensor& target = given(call.target, "target");
  problem.target = is_floating(dtype_of(target, "target"))
                       ? describer.per_class(target, "target", &Offsets::target)
                       : Operand{describer.per_row(target, "target", &Offsets::target)};

  if (call.weight) {
    const AnyArray weight = describer.flat(*call.weight, "weight", problem.all_classes, false);
    require(weight.dtype == accumulator_of(problem.logits.dtype), "weight");
    problem.weight = weight.data;
  }
  problem.has_normalizer = call.normalizer.has_value();
  if (call.normalizer) problem.normalizer = describer.number(*call.normalizer, "normalizer");
  if (call.upstream) describe_upstream(*call.upstream, describer, problem);
  if (call.loss) describe_loss(*call.loss, describer, problem);
  if (call.output) describe_output(*call.output, describer, problem);
  describe_state(given(call.state, "state"), describer, problem);
  describe_rows(call, describer, problem);
  problem.layout = describer.layout();
}

// Python has broadcast both weights to the input's shape.
void describe_pointwise(const Settings& settings, const Call& call, Problem& problem) {
  Pointwise& pointwise = problem.pointwise;
  pointwise.margin = settings.margin;
  pointwise.ignored = settings.ignored_target;

  Describer describer(given(call.input, "input"));
  describe_logits(*call.input, describer, problem);
  const Tensor& target = given(call.target, "target");
  problem.target = Operand{describer.per_row(target, "target", &Offsets::target)};
  if (call.weight) pointwise.weight = describer.per_row(*call.weight, "weight", &Offsets::upstream);
  if (call.pos_weight) {
    pointwise.pos_weight = describer.per_row(*call.pos_weight, "pos_weight", &Offsets::position);
  }
  // A mean always gets a normalizer, so that no step counts an integer target as if it were labels.
  problem.has_normalizer = problem.reduction == Reduction::kMean;
  problem.normalizer = call.normalizer ? describer.number(*call.normalizer, "normalizer")
                                       : Number{{}, static_cast<double>(problem.rows)};
  if (call.upstream) problem.upstream = describer.number(*call.upstream, "upstream");

  require(problem.reduction != Reduction::kNone || problem.pass == Pass::kLoss, "reduction");
  if (problem.sums_loss()) {
    describe_loss(*call.loss, describer, problem);
  } else if (call.loss) {
    problem.loss = describer.per_class(*call.loss, "loss", &Offsets::output, true);
  }
  if (call.output) describe_output(*call.output, describer, problem);
  describe_state(given(call.state, "state"), describer, problem);
  problem.layout = describer.layout();
}

// The value of kLogsumexp is a pass of kLoss. Every other result is an output of kGradient.
void describe_softmax(const Settings& settings, const Call& call, Problem& problem) {
  Describer describer(given(call.input, "input"), settings.dim);
  describe_logits(*call.input, describer, problem);
  const bool is_logsumexp = problem.function == Function::kLogsumexp;
  require(problem.pass == Pass::kGradient || (is_logsumexp && problem.pass == Pass::kLoss), "pass");
  problem.reduction = is_logsumexp ? Reduction::kNone : Reduction::kSum;
  if (problem.has_dense_target()) {
    const Tensor& upstream = given(call.upstream, "upstream");
    problem.target = describer.per_class(upstream, "upstream", &Offsets::target);
    require(problem.target.dtype == problem.logits.dtype, "upstream");
  } else if (is_logsumexp && call.upstream) {
    describe_upstream(*call.upstream, describer, problem);
  }
  if (problem.computes_loss()) {
    describe_loss(*call.loss, describer, problem);
  } else {
    describe_output(*call.output, describer, problem);
  }
  problem.layout = describer.layout();
}

}  // namespace

Problem describe(const Settings& settings, const Call& call) {
  Problem problem;
  problem.function = settings.function;
  problem.reduction = settings.reduction;
  problem.pass = call.pass;
  require(problem.computes_loss() == call.loss.has_value(), "loss");
  require(problem.computes_loss() || call.output, "output");
  if (problem.function == Function::kCrossEntropy) {
    describe_cross_entropy(settings, call, problem);
  } else if (problem.is_pointwise()) {
    describe_pointwise(settings, call, problem);
  } else {
    describe_softmax(settings, call, problem);
  }
  return problem;
}

}  // namespace xent::binding
