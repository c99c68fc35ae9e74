// Reads one tensor's pointer, dtype and strides, and checks that a kernel stays within them.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "binding/calls.h"
#include "core/problem.h"

namespace xent::binding {

inline void require(bool condition, const char* argument) {
  if (condition) return;
  throw std::invalid_argument(std::string("softmax_xent: a kernel's ") + argument +
                              " has the wrong shape, dtype or device");
}

inline const Tensor& given(const MaybeTensor& tensor, const char* name) {
  require(tensor.has_value(), name);
  return *tensor;
}

inline const Settings& given(const Settings* settings) {
  require(settings != nullptr, "settings");
  return *settings;
}

template <class Enum>
Enum checked_enum(const char* name, int64_t value, Enum last) {
  if (value < 0 || value > static_cast<int64_t>(last)) {
    throw std::invalid_argument(std::string("softmax_xent: ") + name + " is out of range");
  }
  return static_cast<Enum>(value);
}

// FSDP frees a tensor by resizing its storage, which leaves the sizes and strides as they were.
inline bool fits_its_storage(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  int64_t end = tensor.storage_offset() + 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 0) return true;
    end += (sizes[axis] - 1) * strides[axis];
  }
  int64_t held = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &held));
  return held >= end * static_cast<int64_t>(tensor.element_size());
}

inline DType dtype_of(const Tensor& tensor, const char* name) {
  using torch::headeronly::ScalarType;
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
inline AnyArray array_of(const Tensor& tensor, const char* name, bool written) {
  const DType dtype = dtype_of(tensor, name);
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

  // Returns the memory of a contiguous tensor of `dtype`, or null if there is no tensor.
  void* data(const MaybeTensor& tensor, const char* name, DType dtype, int64_t length,
             bool written) const {
    if (!tensor) return nullptr;
    const AnyArray array = flat(*tensor, name, length, written);
    require(array.dtype == dtype, name);
    return array.data;
  }

  // The same for elements of type T, which a kernel writes unless T is const.
  template <class T>
  T* typed(const MaybeTensor& tensor, const char* name, int64_t length) const {
    constexpr DType kDType = kDTypeOf<std::remove_const_t<T>>;
    return static_cast<T*>(data(tensor, name, kDType, length, !std::is_const_v<T>));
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

}  // namespace xent::binding
