// Calls into the CUDA driver, for what the runtime of CUDA 12.4 cannot do.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

// A function of the driver. It is looked up at its first use, so that the package loads on a
// machine without a driver.
#define XENT_DRIVER(name)                                                             \
  [] {                                                                                \
    static void* const symbol = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), #name);      \
    if (symbol == nullptr) throw std::runtime_error("the CUDA driver has no " #name); \
    return reinterpret_cast<decltype(&name)>(symbol);                                 \
  }()

namespace xent::cuda {

inline void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* cause = nullptr;
  XENT_DRIVER(cuGetErrorString)(result, &cause);
  throw std::runtime_error(std::string("softmax_xent could not ") + action + ": " +
                           (cause != nullptr ? cause : "unknown error"));
}

}  // namespace xent::cuda
