// Turns a GEMM problem into launches.
#include "cuda/gemm/run.h"

#include "cuda/gemm/job.cuh"
#include "cuda/gemm/row_kernels.cuh"
#include "cuda/host/driver.cuh"
#include "cuda/host/runtime.cuh"

namespace xent::cuda {
namespace {

// Describes a contiguous bfloat16 matrix to TMA, which moves it in boxes of `box_rows` × 128 bytes.
CUtensorMap tensor_map(const BFloat16* data, uint64_t rows, uint64_t columns, uint32_t box_rows) {
  static_assert(kGemmDepth == kStoreClasses && kGemmDepth * sizeof(BFloat16) == 128);
  const cuuint64_t sizes[] = {columns, rows};
  const cuuint64_t row_bytes[] = {columns * sizeof(BFloat16)};
  const cuuint32_t box[] = {kGemmDepth, box_rows};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  check(XENT_DRIVER(cuTensorMapEncodeTiled)(
            &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<BFloat16*>(data), sizes,
            row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a matrix to TMA");
  return map;
}

class GemmLauncher {
 public:
  GemmLauncher(const gemm::GemmProblem& problem, const GemmPlan& plan, int device,
               cudaStream_t stream)
      : job_{{}, {}, {}, problem, plan}, device_(device), stream_(stream) {}

  void forward() {
    const gemm::GemmProblem& problem = job_.problem;
    if (problem.shifts != nullptr) on_rows(guess_shifts, kRowsPerBlock);
    multiply();
    on_rows(merge_rows, kRowsPerBlock);
    if (problem.tile == nullptr) return;
    // This nearly always finds no row to repeat, and returns at once.
    job_.repeats = true;
    multiply();
  }

  void backward() {
    if (job_.problem.source != gemm::Source::kKept) multiply();
    if (job_.problem.checks_logs()) {
      launch_with(job_.problem, clear_rows_to_repeat, 1, 1, stream_);
      on_rows(rewrite_rows<true>, 1);
      job_.problem = job_.problem.with_exact_source();
      job_.plan.choose_epilogue(job_.problem);
      job_.repeats = true;
      multiply();
    } else if (job_.problem.rewrites_tile()) {
      on_rows(rewrite_rows<false>, 1);
    }
    on_rows(finish_rows, kRowsPerBlock);
  }

 private:
  void on_rows(void (*kernel)(gemm::GemmProblem), int rows_per_block) {
    const int blocks = ceil_div(job_.problem.rows(), rows_per_block);
    launch_with(job_.problem, kernel, blocks, kRowKernelThreads, stream_);
  }

  void multiply() {
    const gemm::GemmProblem& problem = job_.problem;
    const int64_t rows = problem.loss.rows;
    if (problem.loss.classes == 0) return;
    const void* kernel = gemm_kernel(job_.plan);
    if (!job_.repeats || job_.plan.stores_gradient) {  // else the launch before has set all this
      allow_shared_memory(kernel, device_, sizeof(GemmShared));
      job_.input = tensor_map(problem.input, rows, problem.hidden, kGemmRows);
      job_.linear_weight = tensor_map(problem.linear_weight, problem.loss.classes, problem.hidden,
                                      kGemmClasses / kGemmCluster);
      if (problem.tile) job_.tile = tensor_map(problem.tile, rows, problem.pitch, kStoreRows);
    }
    void* argument = &job_;
    check(cudaLaunchKernel(kernel, job_.plan.clusters * kGemmCluster, kGemmThreads, &argument,
                           sizeof(GemmShared), stream_),
          "launch a kernel");
  }

  GemmJob job_;
  int device_;
  cudaStream_t stream_;
};

}  // namespace

bool runs_gemm(int device) {
  return attribute(cudaDevAttrComputeCapabilityMajor, device) == 9 &&
         attribute(cudaDevAttrComputeCapabilityMinor, device) == 0;
}

GemmPlan run_gemm(const gemm::GemmProblem& problem, int device, void* stream,
                  const Overrides& overrides) {
  const GemmPlan plan =
      make_gemm_plan(problem, attribute(cudaDevAttrMultiProcessorCount, device), overrides);
  if (problem.loss.rows == 0) return plan;
  // The driver's own functions need a current context, which autograd's threads may not have yet.
  check(cudaSetDevice(device), "select the device");
  GemmLauncher launcher(problem, plan, device, static_cast<cudaStream_t>(stream));
  if (problem.loss.computes_loss()) {
    launcher.forward();
  } else {
    launcher.backward();
  }
  return plan;
}

}  // namespace xent::cuda
