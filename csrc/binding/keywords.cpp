#include "binding/keywords.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "binding/describer.h"

namespace py = pybind11;

namespace xent::binding {
namespace {

// What `connect` was given. These are never released, since they must outlive every call.
struct {
  PyObject *handle_of, *has_storage, *plain_types, *run_on_copies;
} python;

py::object owned(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

Tensor tensor_of(py::handle object) {
  if (python.handle_of == nullptr) throw std::logic_error("_C.connect must come first");
  const py::capsule capsule = owned(PyObject_CallOneArg(python.handle_of, object.ptr()));
  return Tensor(static_cast<AtenTensorHandle>(capsule.get_pointer()));
}

bool holds_its_values(const Tensor& tensor, py::handle object) {
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");  // the ABI has none
  if (tensor.numel() == 0) return true;
  const auto offset = static_cast<uintptr_t>(tensor.storage_offset()) * tensor.element_size();
  const bool has_memory = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) != offset;
  return has_memory && fits_its_storage(tensor) &&
         owned(PyObject_CallMethodNoArgs(object.ptr(), is_neg)).is(py::bool_(false));
}

bool has_storage(py::handle object) {
  if (object.is_none()) return true;
  return PySequence_Contains(python.plain_types, py::type::handle_of(object).ptr()) == 1 &&
         owned(PyObject_CallOneArg(python.has_storage, object.ptr())).is(py::bool_(true)) &&
         fits_its_storage(tensor_of(object));
}

}  // namespace

void connect(py::handle handle_of, py::handle has_storage, py::handle plain_types,
             py::handle run_on_copies) {
  python = {handle_of.inc_ref().ptr(), has_storage.inc_ref().ptr(), plain_types.inc_ref().ptr(),
            run_on_copies.inc_ref().ptr()};
}

PyObject* have_storage(PyObject* /*module*/, PyObject* const* tensors, Py_ssize_t count) {
  try {
    return py::bool_(std::all_of(tensors, tensors + count, has_storage)).release().ptr();
  } catch (...) {
    return raise_in_python();
  }
}

bool read_keyword(py::handle value, MaybeTensor& field) {
  return holds_its_values(field.emplace(tensor_of(value)), value);
}

bool read_keyword(py::handle value, int64_t& field) {
  field = value.cast<int64_t>();
  return true;
}

bool read_keyword(py::handle value, const Settings*& field) {
  field = value.cast<const Settings*>();
  return true;
}

PyObject* run_on_copies(PyObject* name, PyObject* const* values, PyObject* keywords) {
  std::vector<PyObject*> arguments{name};
  arguments.insert(arguments.end(), values, values + PyTuple_GET_SIZE(keywords));
  return PyObject_Vectorcall(python.run_on_copies, arguments.data(), 1, keywords);
}

PyObject* raise_in_python() {
  try {
    throw;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace xent::binding
