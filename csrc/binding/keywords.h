// Reads the keyword arguments of `_C.run` into a Call.
//
// torch's dispatcher would take a microsecond for each few arguments, and would pass them by
// position. So the kernels are no operators, and tensors come over as handles of the stable ABI.
#pragma once

#include <stdexcept>
#include <string>

#include "binding/call.h"
#include "binding/pybind.h"

namespace xent::binding {

// `handle_of(tensor)` returns a capsule with a new AtenTensorHandle. It must outlive every call.
void set_handle_getter(pybind11::handle handle_of);

Tensor tensor_of(pybind11::handle object);

// Takes the tuple of names, and their values, as Python's vectorcall protocol passes them.
// Returns false if a tensor's values are not in its memory: a lazily negated view, one of
// autograd's zero tensors, or a tensor whose storage has been freed.
bool read_keywords(PyObject* names, PyObject* const* values, Call& call);

template <class Enum>
Enum checked_enum(const char* name, int64_t value, Enum last) {
  if (value < 0 || value > static_cast<int64_t>(last)) {
    throw std::invalid_argument(std::string("softmax_xent: ") + name + " is out of range");
  }
  return static_cast<Enum>(value);
}

}  // namespace xent::binding
