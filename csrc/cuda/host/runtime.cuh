// Helpers around the CUDA runtime's host API.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace xent::cuda {

constexpr int kMaxDevices = 128;  // torch's device indices are 8-bit

inline void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("softmax_xent could not ") + action + ": " +
                           cudaGetErrorString(error));
}

// A device's first call may come under graph capture, which otherwise forbids setting things up.
class AllowedUnderCapture {
 public:
  AllowedUnderCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~AllowedUnderCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  AllowedUnderCapture(const AllowedUnderCapture&) = delete;
  AllowedUnderCapture& operator=(const AllowedUnderCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace xent::cuda
