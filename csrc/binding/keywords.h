// Makes a Python function of each kind of call, which takes the call's fields as keywords.
//
// torch's dispatcher would take a microsecond for each few arguments, and pybind11 would build a
// dict. So these use Python's vectorcall protocol, and tensors come as handles of the stable ABI.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <variant>

#include "binding/calls.h"
#include "binding/pybind.h"
#include "binding/run.h"

namespace xent::binding {

// `handle_of(tensor)` returns a capsule with a new AtenTensorHandle, and `has_storage(tensor)` is
// torch's. `run_on_copies(name, **keywords)` takes a call in which a tensor's values are not in its
// memory: a lazily negated view, one of autograd's zero tensors, or one whose storage is too small.
void connect(pybind11::handle handle_of, pybind11::handle has_storage, pybind11::handle plain_types,
             pybind11::handle run_on_copies);

// `_C.have_storage(*tensors)`: whether each is None, or a plain tensor that fits its storage.
PyObject* have_storage(PyObject* module, PyObject* const* tensors, Py_ssize_t count);

// Each returns false if the value is not in its memory.
bool read_keyword(pybind11::handle value, MaybeTensor& field);
bool read_keyword(pybind11::handle value, int64_t& field);
bool read_keyword(pybind11::handle value, const Settings*& field);

PyObject* run_on_copies(PyObject* name, PyObject* const* values, PyObject* keywords);

// Sets Python's error from the exception that is being handled, and returns null.
PyObject* raise_in_python();

template <class Call>
bool read_keywords(PyObject* keywords, PyObject* const* values, Call& call) {
  using Field = std::variant<MaybeTensor Call::*, int64_t Call::*, const Settings * Call::*>;
  static const auto fields = [] {
    std::unordered_map<std::string_view, Field> by_name;
    Call::template for_each_keyword<Call>([&](auto name, Field field) { by_name[name] = field; });
    return by_name;
  }();
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(keywords); ++index) {
    const pybind11::handle value = values[index];
    if (value.is_none()) continue;
    const auto name = pybind11::handle(PyTuple_GET_ITEM(keywords, index)).cast<std::string_view>();
    const auto field = fields.find(name);
    if (field == fields.end()) throw pybind11::type_error("no keyword " + std::string(name));
    const auto read = [&](auto member) { return read_keyword(value, call.*member); };
    if (!std::visit(read, field->second)) return false;
  }
  return true;
}

template <class Call>
PyObject* run_from_python(PyObject* name, PyObject* const* values, Py_ssize_t positional,
                          PyObject* keywords) {
  try {
    if (positional != 0 || keywords == nullptr)
      throw pybind11::type_error("it takes only keywords");
    Call call;
    if (!read_keywords(keywords, values, call)) return run_on_copies(name, values, keywords);
    const pybind11::gil_scoped_release unlocked;
    run(call);
  } catch (...) {
    return raise_in_python();
  }
  return pybind11::none().release().ptr();
}

// Adds a function that gets `name` in the place of `self`.
template <auto kFunction>
void add_vectorcall(pybind11::module_& module, const char* name, int flags = METH_KEYWORDS) {
  static PyMethodDef definition{name,
                                reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(kFunction)),
                                METH_FASTCALL | flags, nullptr};
  module.attr(name) = pybind11::reinterpret_steal<pybind11::object>(
      PyCFunction_New(&definition, pybind11::str(name).ptr()));
}

}  // namespace xent::binding
