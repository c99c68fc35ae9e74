// Turns a problem into launches.
#include "cuda/host/run.h"

#include <algorithm>

#include "cuda/host/bad_label.h"
#include "cuda/host/device_state.cuh"
#include "cuda/host/once.h"
#include "cuda/host/runtime.cuh"
#include "cuda/kernels/table.h"

namespace xent::cuda {
namespace {

void allow_large_clusters(const void* kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "allow a large cluster");
}

// Asks for blocks that each fill a multiprocessor, so the answer holds for every plan. A small GPU
// or a MIG slice may have too few multiprocessors for the portable size.
int find_largest_cluster(const Device& device) {
  const void* kernel = auxiliary_kernel(Auxiliary::kCheckGuess, {});
  const int bytes = device.shared_bytes_per_block - kStaticSharedBytes;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserve shared memory");
  allow_large_clusters(kernel);
  const cudaLaunchConfig_t config{
      dim3(kLargeCluster), dim3(kWarpSize), static_cast<size_t>(bytes), nullptr, nullptr, 0};
  int size = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&size, kernel, &config), "query the device");
  return size;
}

Device describe(int index) {
  const AllowedUnderCapture allowed;
  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, auxiliary_kernel(Auxiliary::kEndForward, {})),
        "load its kernels on this GPU");
  // A new GPU may be running PTX that was compiled for an old one.
  const bool hopper = code.ptxVersion >= 90;
  Device device{attribute(cudaDevAttrMultiProcessorCount, index),
                attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, index),
                attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index), 1, hopper};
  if (hopper) device.l2_bytes = attribute(cudaDevAttrL2CacheSize, index);
  if (hopper && attribute(cudaDevAttrClusterLaunch, index) != 0) {
    device.largest_cluster = find_largest_cluster(device);
  }
  return device;
}

const Device& device_at(int index) {
  static Once described[kMaxDevices];
  static Device devices[kMaxDevices];
  described[index].call([index] { devices[index] = describe(index); });
  return devices[index];
}

const void* walking_kernel_for(const Problem& problem, const Plan& plan) {
  switch (problem.logits.dtype) {
    case DType::kFloat16: return walking_kernel<Half>(problem, plan);
    case DType::kBFloat16: return walking_kernel<BFloat16>(problem, plan);
    case DType::kFloat32: return walking_kernel<float>(problem, plan);
    default: return walking_kernel<double>(problem, plan);
  }
}

class Launcher {
 public:
  Launcher(Job& job, int device, cudaStream_t stream)
      : job_(job), device_(device), stream_(stream) {}

  void auxiliary(Auxiliary which, int blocks, int threads) {
    configure(blocks, threads, 1, 0);
    launch(auxiliary_kernel(which, job_.problem));
  }

  // Counts in the labels' own layout. That nearly always has one axis, so no row's offset needs a
  // division.
  void count_labels() {
    const RowLayout rows = job_.problem.layout;
    job_.problem.layout = layout_of_target(rows);
    auxiliary(Auxiliary::kCountLabels, job_.plan.counting_blocks, kMaxThreads);
    job_.problem.layout = rows;
  }

  void begin() {
    const Pass pass = job_.problem.pass;
    const int counting_blocks = job_.plan.counting_blocks;
    if (pass == Pass::kLossAndGradient || pass == Pass::kLossAndGuess) {
      if (counting_blocks > 0) count_labels();
      if (counting_blocks != 1) sum(Auxiliary::kBeginForward, counting_blocks);
    } else if (pass == Pass::kGradientUnlessGuessed) {
      auxiliary(Auxiliary::kCheckGuess, 1, 1);
    }
  }

  void sum(Auxiliary which, int partials) {
    auxiliary(which, 1, std::clamp(round_up(partials, kWarpSize), kWarpSize, kMaxThreads));
  }

  void walk() {
    Plan& plan = job_.plan;
    const void* kernel = walking_kernel_for(job_.problem, plan);
    // The device's limit, so that it serves every plan.
    allow_shared_memory(kernel, device_,
                        device_at(device_).shared_bytes_per_block - kStaticSharedBytes);
    if (plan.cluster > kMaxCluster) allow_large_clusters(kernel);
    configure(plan.clusters, plan.threads, plan.cluster, plan.shared_bytes);
    if (plan.most_waves > 0) {
      plan.limit_waves(resident_clusters(kernel));
      config_.gridDim = plan.clusters * plan.cluster;
    }
    launch(kernel);
  }

 private:
  void configure(int clusters, int threads, int cluster, int shared_bytes) {
    config_ = {dim3(clusters * cluster),
               dim3(threads),
               static_cast<size_t>(shared_bytes),
               stream_,
               attributes_,
               0};
    if (cluster > 1) {
      cudaLaunchAttribute& size = attributes_[config_.numAttrs++];
      size.id = cudaLaunchAttributeClusterDimension;
      size.val.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
    }
  }

  int resident_clusters(const void* kernel) const {
    const Plan& plan = job_.plan;
    int count = 0;
    if (plan.cluster > 1) {
      check(cudaOccupancyMaxActiveClusters(&count, kernel, &config_), "size its grid");
      return count;
    }
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, plan.threads,
                                                        plan.shared_bytes),
          "size its grid");
    return count * device_at(device_).multiprocessors;
  }

  void launch(const void* kernel) {
    if (job_.plan.overlaps_launches) {
      cudaLaunchAttribute& overlap = attributes_[config_.numAttrs++];
      overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      overlap.val.programmaticStreamSerializationAllowed = 1;
    }
    void* arguments[] = {&job_};
    check(cudaLaunchKernelExC(&config_, kernel, arguments), "launch a kernel");
  }

  Job& job_;
  int device_;
  cudaStream_t stream_;
  cudaLaunchConfig_t config_{};
  cudaLaunchAttribute attributes_[2]{};
};

}  // namespace

Plan run(const Problem& problem, int device, void* stream, const Overrides& overrides,
         const UserKernels* user_kernels) {
  const Plan plan = make_plan(problem, device_at(device), overrides);
  const auto queue = static_cast<cudaStream_t>(stream);
  const bool has_partials = problem.sums_loss() && plan.clusters > 1;
  unsigned* arrivals =
      has_partials && plan.reduces_in_kernel ? arrival_counter(device, queue) : nullptr;
  Job job{bad_label_channel(device), guess_slot(problem, device), arrivals, plan, problem};
  job.problem.pass = plan.pass;
  Launcher launcher(job, device, queue);

  if (plan.kernel != Kernel::kRegisterLoss) launcher.begin();
  if (problem.function == Function::kUser) {
    launch_user_kernel(*user_kernels, job, device_at(device).multiprocessors, stream);
  } else {
    launcher.walk();
  }
  // If no arrival counter was left, one warp adds in the order that the walk would have, to the
  // same bits.
  if (has_partials && arrivals == nullptr) {
    launcher.sum(Auxiliary::kEndForward, plan.reduces_in_kernel ? 1 : plan.clusters);
  }
  return plan;
}

std::string describe_build() {
  std::string text = "CUDA " + version_text(CUDART_VERSION) + " for";
  for (const int arch : {__CUDA_ARCH_LIST__}) text += " sm_" + std::to_string(arch / 10);
  return text;
}

}  // namespace xent::cuda
