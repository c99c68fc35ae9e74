// pybind11, with a state of its own. It would otherwise pass our exceptions to torch's handlers,
// whose C++ runtime is not the one that a manylinux wheel carries.
#pragma once

#define PYBIND11_BUILD_ABI "_softmax_xent"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
