#include "cuda/host/runtime.cuh"

#include <stdexcept>
#include <string>

namespace xent::cuda {
namespace {

constexpr const char* kReinstall = "pip install --force-reinstall --no-deps .";

std::string toolkit_and_driver() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return " It was built with CUDA " + version_text(CUDART_VERSION) + ", and " +
         (driver == 0 ? "no driver was found."
                      : "the driver supports CUDA " + version_text(driver) + ".");
}

std::string rebuild_for_this_gpu() {
  int device = 0;
  int major = 0;
  int minor = 0;
  if (cudaGetDevice(&device) != cudaSuccess ||
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device) != cudaSuccess ||
      cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device) != cudaSuccess) {
    return "";
  }
  const std::string capability = std::to_string(major) + "." + std::to_string(minor);
  return " Rebuild it for this GPU, from its source folder: TORCH_CUDA_ARCH_LIST=" + capability +
         " " + kReinstall;
}

std::string remedy_for(cudaError_t error) {
  switch (error) {
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
      return toolkit_and_driver() +
             " Update the driver. Or put the nvcc of a toolkit that it supports on PATH, and "
             "rebuild from the source folder: " +
             kReinstall;
    case cudaErrorUnsupportedPtxVersion:
      return toolkit_and_driver() +
             " This GPU has to compile PTX, which needs a driver as new as the toolkit. Update the "
             "driver, or do without PTX." +
             rebuild_for_this_gpu();
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorInvalidKernelImage:
    case cudaErrorInvalidPtx:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled: return rebuild_for_this_gpu();
    default: return "";
  }
}

}  // namespace

void throw_error(cudaError_t error, const char* action) {
  const std::string remedy = remedy_for(error);
  cudaGetLastError();  // or a later call would report it again
  throw std::runtime_error(std::string("softmax_xent could not ") + action + ": " +
                           cudaGetErrorString(error) + "." + remedy);
}

}  // namespace xent::cuda
