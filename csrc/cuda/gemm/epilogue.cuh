// The loss's epilogue. It turns a warp's accumulators into partial records, and into bfloat16
// values that it stores through shared memory, or the tail's bytes that it stores from registers.
// Each warp works alone, so it needs no barrier.
#pragma once

#include "core/gemm/rows.h"
#include "cuda/device/pack.cuh"
#include "cuda/device/team.cuh"
#include "cuda/gemm/loss_kernels.cuh"
#include "cuda/gemm/main_loop.cuh"

namespace xent::cuda {

template <Profile kProfile, Stored kStored>
class LossEpilogue : public LossEpilogueTypes {
 public:
  __device__ __forceinline__ LossEpilogue(const Arguments& arguments, Shared& shared, int warp)
      : arguments_(arguments), boxes_(shared.boxes[warp]), warp_(warp % kWarpgroupWarps) {}

  // `first_row` is that of the block's tile.
  __device__ __forceinline__ void run(Accumulators& sums, int first_row, int class_tile) const {
    // `held` is the half of the accumulators that holds the logits by now.
    const auto take_half = [&](int half, int held) {
      const int warp_row = first_row + half * kWgmmaRows + warp_ * kStoreRows;
      if (!kStoresTail && lane() == 0) wait_for_tma_reads();
      XENT_UNROLL
      for (int i = 0; i < 2; ++i) {
        compute_row(
            warp_row + 8 * i + lane() / gemm::kFragmentsPerRow, class_tile,
            [&](int position) { return sums.at(2 * held + i, position); },
            [&](int first, const Pack<BFloat16>& pack) { stage(8 * i, first, pack); });
      }
      if (stores()) store_boxes(warp_row, class_tile);
    };
    if constexpr (Fragment::Loss::kHasRunTimeOptions || kProfile == Profile::kCappedLogProbs) {
      // Two copies of this code would not fit the instruction cache.
      XENT_NO_UNROLL
      for (int half = 0; half < Accumulators::kHalves; ++half) {
        take_half(half, 0);
        sums.drop_first_half();
      }
    } else {
      XENT_UNROLL
      for (int half = 0; half < Accumulators::kHalves; ++half) take_half(half, half);
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void finish() const {
    if (!kStoresTail && lane() == 0) wait_for_tma_stores();
  }

 private:
  using Fragment = gemm::Fragment<kProfile>;
  static constexpr bool kStoresGradient = kStored == Stored::kGradient;
  static constexpr bool kStoresTail = kStored == Stored::kTail;

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  __device__ __forceinline__ const gemm::GemmProblem& problem() const { return arguments_.problem; }
  __device__ __forceinline__ bool stores() const {
    return !kStoresTail && problem().tile != nullptr;
  }

  // A row past the last takes part in the shuffles like an ignored one.
  template <class LogitAt, class Stage>
  __device__ __forceinline__ void compute_row(int row, int class_tile, const LogitAt& logit_at,
                                              const Stage& stage) const {
    const int valid_row = min(row, problem().rows() - 1);
    const float shift = !kStoresGradient && stores() ? problem().shifts[valid_row] : 0;
    const Label<float> label = label_of_row(problem().loss, valid_row);
    const bool kept = label.kept() && row == valid_row;
    const auto formula = formula_of_row<kProfile>(problem().loss, valid_row);
    const gemm::FragmentClasses classes = Accumulators::classes_of(class_tile);
    // The ids' entries will replace whatever a stored gradient has in their places.
    const uint64_t left_out = kStoresGradient ? 0
                                              : gemm::positions_left_out<kProfile>(
                                                    problem(), valid_row, class_tile, classes);
    const Fragment fragment(problem(), formula, classes, label.index, left_out, logit_at);
    // An ignored row may hold NaN, which would reach the weight's gradient even at a scale of 0.
    const auto round = [&](int first, const float (&values)[gemm::kBatchSize]) {
      auto pack = Pack<BFloat16>::rounded(values);
      XENT_UNROLL
      for (uint32_t& word : pack.words) word = kept ? word : 0;
      if (stores()) stage(first, pack);
    };

    // Each branch starts with __syncwarp, so that the boxes are free and stmatrix has every lane.
    if constexpr (kStoresGradient) {
      const gemm::RowGradient gradient(problem(), valid_row, label);
      __syncwarp();
      fragment.differentiate(gradient.summary, round);
    } else {
      __syncwarp();
      const WarpGroup row_threads{gemm::kFragmentsPerRow - 1};
      const float largest = row_threads.max(fragment.largest_logit());
      const auto to_shift = [&](float max) {
        return Math<float>::exp(max - shift, formula.rate());
      };
      auto record = kStoresTail
                        ? store_tail(fragment, largest, formula.rate(), row, class_tile, kept)
                        : fragment.exponentiate(largest, to_shift, round);
      record.add_sums_across(row_threads);
      if (!kept || problem().scratch == nullptr) return;
      if (fragment.holds_label()) problem().label_logits()[row] = fragment.label_logit();
      if (lane() % gemm::kFragmentsPerRow == 0) {
        gemm::store_partial_record(problem(), row, class_tile, record);
      }
    }
  }

  // Returns the fragment's sums. Two batches are one store, and a row's four are neighbours.
  __device__ __forceinline__ auto store_tail(const Fragment& fragment, float largest, float rate,
                                             int row, int class_tile, bool kept) const {
    const gemm::Tail& tail = problem().tail;
    const int share = lane() % gemm::kFragmentsPerRow;
    const auto to_byte = [&](float max) {
      const gemm::TailExponent of_tile(row, max, rate);
      if (share == 0) tail.exponents_of(class_tile)[row] = kept ? of_tile.exponent : -INFINITY;
      return of_tile.to_byte;
    };
    uint8_t* bytes = tail.bytes_of(row) + class_tile * kGemmClasses + share * kPackBytes;
    uint32_t words[4];
    const auto store = [&](int first, const float (&values)[gemm::kBatchSize]) {
      XENT_UNROLL
      for (int i = 0; i < gemm::kBatchSize; i += 4) {
        const uint32_t word = round_to_e5m2(values[i], values[i + 1], values[i + 2], values[i + 3]);
        words[(first + i) % kPackBytes / 4] = kept ? word : 0;
      }
      if (first % kPackBytes == 0 || row >= tail.rows) return;
      __stcs(reinterpret_cast<uint4*>(bytes + first / kPackBytes * gemm::kClassSpan),
             bit_cast<uint4>(words));
    };
    return fragment.exponentiate(largest, to_byte, store);
  }

  // Writes the batch at position `first` of every fragment of 8 rows, in TMA's swizzled layout.
  // Together those batches are 32 neighbouring classes.
  __device__ __forceinline__ void stage(int first_row, int first,
                                        const Pack<BFloat16>& pack) const {
    constexpr int kPackClasses = kPackSize<BFloat16>;
    const int first_class = first * gemm::kFragmentsPerRow;
    const int row = lane() % 8;
    const int swizzled = (first_class % kStoreClasses / kPackClasses + lane() / 8) ^ row;
    Box& box = boxes_[first_class / kStoreClasses];
    store_matrices(&box[first_row + row][swizzled * kPackClasses], pack.words);
  }

  __device__ __forceinline__ void store_boxes(int first_row, int class_tile) const {
    fence_for_tma();
    __syncwarp();
    if (lane() != 0) return;
    XENT_UNROLL
    for (int box = 0; box < kStoreBoxes; ++box) {
      tma_store(arguments_.tile, first_row, class_tile * kGemmClasses + box * kStoreClasses,
                boxes_[box]);
    }
  }

  const Arguments& arguments_;
  Box* boxes_;
  int warp_;  // within its warpgroup
};

}  // namespace xent::cuda
