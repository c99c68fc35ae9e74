// The GEMM with the epilogue for a top-k, which stores the float32 logits straight from registers.
// The four threads of a row fill a sector with each store.
#include "core/gemm/logits.h"
#include "cuda/device/team.cuh"
#include "cuda/gemm/kernel.cuh"
#include "cuda/gemm/loss_kernels.cuh"

namespace xent::cuda {
namespace {

template <Profile kProfile>
class LogitsEpilogue : public LossEpilogueTypes {
 public:
  __device__ __forceinline__ LogitsEpilogue(const Arguments& arguments, Shared& /*shared*/,
                                            int warp)
      : problem_(arguments.problem), warp_(warp % kWarpgroupWarps) {}

  __device__ __forceinline__ void run(Accumulators& sums, int first_row, int class_tile) const {
    const int lane = threadIdx.x % kWarpSize;
    const gemm::FragmentClasses classes = Accumulators::classes_of(class_tile);
    const int count = classes.count_below(problem_.loss.classes);
    XENT_NO_UNROLL
    for (int half = 0; half < Accumulators::kHalves; ++half) {
      XENT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int row = first_row + half * kWgmmaRows + warp_ * kStoreRows + 8 * i +
                        lane / gemm::kFragmentsPerRow;
        const bool exists = row < problem_.rows();
        float* logits = problem_.logits + int64_t{row} * problem_.pitch + classes.first;
        XENT_UNROLL
        for (int at = 0; at < gemm::kFragmentSize; at += 2) {
          const float2 pair{sums.at(i, at), sums.at(i, at + 1)};
          if (exists) __stcs(reinterpret_cast<float2*>(logits + at * gemm::kFragmentsPerRow), pair);
        }
        if (XENT_SELDOM(count < gemm::kFragmentSize)) {
          XENT_UNROLL
          for (int at = 0; at < gemm::kFragmentSize; ++at) {
            sums.at(i, at) = at < count ? sums.at(i, at) : -INFINITY;
          }
        }
        gemm::store_segment<kProfile, gemm::kFragmentSize>(
            problem_, exists ? row : 0, class_tile, [&](int at) { return sums.at(i, at); }, count,
            WarpGroup{gemm::kFragmentsPerRow - 1}, exists && lane % gemm::kFragmentsPerRow == 0);
      }
      sums.drop_first_half();
    }
  }

  __device__ __forceinline__ void finish() const {}

 private:
  const gemm::GemmProblem& problem_;
  int warp_;  // within its warpgroup
};

}  // namespace

const void* logits_kernel(Profile profile) {
  return profile == Profile::kFull
             ? reinterpret_cast<const void*>(linear_gemm<LogitsEpilogue<Profile::kFull>>)
             : reinterpret_cast<const void*>(linear_gemm<LogitsEpilogue<Profile::kLogProbs>>);
}

}  // namespace xent::cuda
