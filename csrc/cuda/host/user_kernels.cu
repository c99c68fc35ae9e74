#include "cuda/host/user_kernels.h"

#include "cuda/host/driver.cuh"
#include "cuda/host/runtime.cuh"

namespace xent::cuda {
namespace {

// The driver needs a current context, which a thread has only once the runtime has used it.
void bind_context() {
  int device = 0;
  check(cudaGetDevice(&device), "query the device");
  check(cudaSetDevice(device), "select the device");
}

CUfunction function_of(void* kernel) {
  const AllowedUnderCapture allowed;  // a device's first use of a kernel loads it
  bind_context();
  CUfunction function = nullptr;
  check(XENT_DRIVER(cuKernelGetFunction)(&function, static_cast<CUkernel>(kernel)),
        "load a user's loss on this GPU");
  return function;
}

}  // namespace

UserKernels load_user_kernels(const std::string& cubin) {
  const AllowedUnderCapture allowed;
  bind_context();
  CUlibrary library = nullptr;
  check(XENT_DRIVER(cuLibraryLoadData)(&library, cubin.data(), nullptr, nullptr, 0, nullptr,
                                       nullptr, 0),
        "load a user's loss");
  const auto kernel_named = [&](const char* name) {
    CUkernel kernel = nullptr;
    check(XENT_DRIVER(cuLibraryGetKernel)(&kernel, library, name), "find a user's loss");
    return kernel;
  };
  return {kernel_named("xent_plain_points"), kernel_named("xent_points")};
}

void launch_user_kernel(const UserKernels& kernels, Job job, int multiprocessors, void* stream) {
  Plan& plan = job.plan;
  const CUfunction function =
      function_of(plan.kernel == Kernel::kPlainPoints ? kernels.plain : kernels.general);
  if (plan.most_waves > 0) {
    int blocks = 0;
    check(XENT_DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor)(&blocks, function, plan.threads,
                                                                   0),
          "size its grid");
    plan.limit_waves(blocks * multiprocessors);
  }
  CUlaunchAttribute overlap{};
  overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlap.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{};
  config.gridDimX = plan.clusters;
  config.blockDimX = plan.threads;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.hStream = static_cast<CUstream>(stream);
  config.attrs = &overlap;
  config.numAttrs = plan.overlaps_launches ? 1 : 0;
  void* arguments[] = {&job};
  check(XENT_DRIVER(cuLaunchKernelEx)(&config, function, arguments, nullptr), "launch a kernel");
}

}  // namespace xent::cuda
