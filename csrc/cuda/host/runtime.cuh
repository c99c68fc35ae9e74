// Helpers around the CUDA runtime's host API.
#pragma once

#include <cuda_runtime.h>

#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>

namespace xent::cuda {

constexpr int kMaxDevices = 128;  // torch's device indices are 8-bit

// Turns CUDA's 12040 into "12.4".
inline std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// If the build does not suit the driver or the GPU, the message also names the remedy.
[[noreturn]] void throw_error(cudaError_t error, const char* action);

inline void check(cudaError_t error, const char* action) {
  if (error != cudaSuccess) throw_error(error, action);
}

inline int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "query the device");
  return value;
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(stream, &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

// Lets a kernel have `bytes` of dynamic shared memory. Only the first call for it has any effect.
inline void allow_shared_memory(const void* kernel, int device, int bytes) {
  static std::mutex mutex;
  static std::set<std::pair<const void*, int>> allowed;
  const std::lock_guard lock(mutex);
  if (allowed.count({kernel, device}) != 0) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserve shared memory");
  allowed.insert({kernel, device});
}

// Launches a kernel whose one argument is `problem`, on the cudaStream_t `stream`.
template <class AnyProblem>
void launch_with(AnyProblem problem, void (*kernel)(AnyProblem), unsigned blocks, int threads,
                 void* stream) {
  void* argument = &problem;
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, &argument, 0,
                         static_cast<cudaStream_t>(stream)),
        "launch a kernel");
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
