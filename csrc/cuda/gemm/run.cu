// Turns a GEMM problem into launches.
#include "cuda/gemm/run.h"

#include "cuda/gemm/loss_kernels.cuh"
#include "cuda/gemm/row_kernels.cuh"
#include "cuda/gemm/tensor_map.cuh"
#include "cuda/host/runtime.cuh"

namespace xent::cuda {
namespace {

class GemmLauncher {
 public:
  GemmLauncher(const gemm::GemmProblem& problem, const GemmPlan& plan, int device,
               cudaStream_t stream)
      : problem_(problem), plan_(plan), device_(device), stream_(stream) {}

  void forward() {
    clear_schedule();
    if (problem_.shifts != nullptr) on_rows(guess_shifts, kRowsPerBlock);
    multiply(false);
    if (problem_.logits != nullptr) return;
    on_rows(merge_rows, kRowsPerBlock);
    // This nearly always finds no row to repeat, and returns at once.
    if (problem_.tile != nullptr) multiply(true);
  }

  void backward() {
    const bool multiplies = problem_.source != gemm::Source::kKept;
    if (multiplies || problem_.checks_logs()) clear_schedule();
    if (multiplies) multiply(false);
    if (problem_.has_tail()) return on_rows(split_rows, kRowsPerBlock);
    if (problem_.checks_logs()) {
      on_rows(rewrite_rows<true>, 1);
      problem_ = problem_.with_exact_source();
      plan_.choose_epilogue(problem_);
      multiply(true);
    } else if (problem_.rewrites_tile()) {
      on_rows(rewrite_rows<false>, 1);
    }
    on_rows(finish_rows, kRowsPerBlock);
  }

 private:
  void clear_schedule() {
    const auto bytes = gemm::schedule_words(problem_.loss.rows) * sizeof(int32_t);
    check(cudaMemsetAsync(problem_.schedule, 0, bytes, stream_), "clear a schedule");
  }

  void on_rows(void (*kernel)(gemm::GemmProblem), int rows_per_block) {
    const int blocks = ceil_div(problem_.rows(), rows_per_block);
    launch_with(problem_, kernel, blocks, kRowKernelThreads, stream_);
  }

  void multiply(bool repeats) {
    constexpr int kSharedBytes = sizeof(KernelShared<LossEpilogueTypes>);
    static_assert(kGemmDepth == kStoreClasses && kGemmDepth * sizeof(BFloat16) == kBoxBytes);
    const int32_t rows = problem_.rows(), classes = problem_.loss.classes, hidden = problem_.hidden;
    if (classes == 0) return;
    const Schedule schedule(problem_);
    GemmJob job{tensor_map(problem_.input, rows, hidden, kGemmRows),
                tensor_map(problem_.linear_weight, classes, hidden, kGemmClasses / kGemmCluster),
                problem_.bias,
                hidden,
                classes,
                {ceil_div(rows, gemm::kTileRows), problem_.class_tiles(), plan_.group,
                 repeats ? schedule.listed : nullptr},
                schedule.listed_count,
                schedule.tiles_taken + repeats};
    LossEpilogueTypes::Arguments epilogue{{}, problem_};
    if (problem_.tile) epilogue.tile = tensor_map(problem_.tile, rows, problem_.pitch, kStoreRows);

    const void* kernel = loss_kernel(plan_);
    allow_shared_memory(kernel, device_, kSharedBytes);
    void* arguments[] = {&job, &epilogue};
    check(cudaLaunchKernel(kernel, plan_.clusters * kGemmCluster, kGemmThreads, arguments,
                           kSharedBytes, stream_),
          "launch a kernel");
  }

  gemm::GemmProblem problem_;
  GemmPlan plan_;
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
