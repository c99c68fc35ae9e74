#include "binding/keywords.h"

#include <string_view>
#include <unordered_map>

namespace py = pybind11;

namespace xent::binding {
namespace {

PyObject* handle_getter = nullptr;

const std::unordered_map<std::string_view, std::optional<Tensor> Call::*> kTensorFields = {
    {"input", &Call::input},
    {"target", &Call::target},
    {"weight", &Call::weight},
    {"normalizer", &Call::normalizer},
    {"upstream", &Call::upstream},
    {"state", &Call::state},
    {"loss", &Call::loss},
    {"output", &Call::output},
    {"third", &Call::third},
    {"fourth", &Call::fourth},
    {"second_output", &Call::second_output},
    {"third_output", &Call::third_output},
    {"fourth_output", &Call::fourth_output},
    {"sample_weight", &Call::sample_weight},
    {"logsumexp_upstream", &Call::logsumexp_upstream},
    {"entropy_upstream", &Call::entropy_upstream},
    {"bare_loss", &Call::bare_loss},
    {"logsumexp", &Call::logsumexp},
    {"entropy", &Call::entropy},
    {"argmax", &Call::argmax},
    {"slice_records", &Call::slice_records},
    {"other_slice_records", &Call::other_slice_records},
    {"linear_weight", &Call::linear_weight},
    {"linear_bias", &Call::linear_bias},
    {"tile", &Call::tile},
    {"shifts", &Call::shifts},
    {"scratch", &Call::scratch},
    {"row_scales", &Call::row_scales},
    {"scaled_input", &Call::scaled_input},
    {"scaled_ones", &Call::scaled_ones},
    {"temperature", &Call::temperature},
    {"mask", &Call::mask},
    {"largest_entry", &Call::largest_entry},
    {"ids", &Call::ids},
    {"id_logits", &Call::id_logits},
    {"id_values", &Call::id_values},
    {"entry_classes", &Call::entry_classes},
    {"entry_values", &Call::entry_values},
    {"factors", &Call::factors},
    {"masses", &Call::masses},
    {"other_bounds", &Call::other_bounds},
    {"input_sizes", &Call::input_sizes},
    {"input_factors", &Call::input_factors},
};

py::object owned(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

bool holds_its_values(const Tensor& tensor, py::handle object) {
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");  // the ABI has none
  if (tensor.numel() == 0) return true;
  const auto offset = static_cast<uintptr_t>(tensor.storage_offset()) * tensor.element_size();
  const bool has_memory = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) != offset;
  return has_memory && owned(PyObject_CallMethodNoArgs(object.ptr(), is_neg)).is(py::bool_(false));
}

void read_number(std::string_view name, py::handle value, Call& call) {
  if (name == "derivative") {
    call.derivative = checked_enum("derivative", value.cast<int64_t>(), Derivative::kWeightPerRow);
  } else if (name == "accumulate") {
    call.accumulate = value.cast<bool>();
  } else if (name == "first_class") {
    call.first_class = value.cast<int64_t>();
  } else if (name == "all_classes") {
    call.all_classes = value.cast<int64_t>();
  } else if (name == "classes") {
    call.classes = value.cast<int64_t>();
  } else if (name == "source") {
    call.source = checked_enum("source", value.cast<int64_t>(), gemm::Source::kExact);
  } else if (name == "step") {
    call.step = checked_enum("step", value.cast<int64_t>(), IdStep::kEntries);
  } else if (name == "ids_are_sorted") {
    call.ids_are_sorted = value.cast<bool>();
  } else if (name == "sharing") {
    call.sharing = checked_enum("sharing", value.cast<int64_t>(), Sharing::kNone);
  } else if (name == "ceiling") {
    call.ceiling = value.cast<double>();
  } else if (name == "label_share") {
    call.label_share = value.cast<double>();
  } else {
    throw py::type_error("run() has no keyword " + std::string(name));
  }
}

}  // namespace

void set_handle_getter(py::handle handle_of) { handle_getter = handle_of.inc_ref().ptr(); }

Tensor tensor_of(py::handle object) {
  const py::capsule capsule = owned(PyObject_CallOneArg(handle_getter, object.ptr()));
  return Tensor(static_cast<AtenTensorHandle>(capsule.get_pointer()));
}

bool read_keywords(PyObject* names, PyObject* const* values, Call& call) {
  if (handle_getter == nullptr) throw std::logic_error("_C.connect must come before _C.run");
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(names); ++index) {
    const py::handle value = values[index];
    if (value.is_none()) continue;
    const auto name = py::handle(PyTuple_GET_ITEM(names, index)).cast<std::string_view>();
    const auto field = kTensorFields.find(name);
    if (field == kTensorFields.end()) {
      read_number(name, value, call);
    } else if (!holds_its_values((call.*field->second).emplace(tensor_of(value)), value)) {
      return false;
    }
  }
  return true;
}

}  // namespace xent::binding
