// pybind11, with a state of its own. It would otherwise pass our exceptions to torch's handlers,
// whose C++ runtime is not the one that a manylinux wheel carries.
#pragma once

#define PYBIND11_BUILD_ABI "_softmax_xent"

// The pybind11 that torch 2.11 bundles refuses to compile under this macro of stable_torch.h.
#pragma push_macro("TORCH_TARGET_VERSION")
#undef TORCH_TARGET_VERSION
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#pragma pop_macro("TORCH_TARGET_VERSION")
