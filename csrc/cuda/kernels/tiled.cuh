// The kernel for rows that cannot be read in packs one at a time: short rows that follow each other
// in memory, and the columns of an inner class axis, as in segmentation.
//
// A block copies a tile of many rows to shared memory in packs, whatever rows the packs belong to,
// so its global accesses are coalesced. Each thread, or each small team, then walks one row of the
// tile element by element, and overwrites it with its gradient. The block copies the tile out in
// packs.
#pragma once

#include "cuda/device/element_walk.cuh"
#include "cuda/device/staging.cuh"

namespace xent::cuda {

// One array's part of a tile: a single run of whole rows, or one run of rows for each class.
template <class T>
class Tile {
 public:
  __device__ __forceinline__ Tile(const Job& job, const T* first, const Stage& stage, int rows)
      : job_(job),
        copy_(place_like(first, reinterpret_cast<T*>(shared_memory() + stage.offset), kPackBytes)),
        pitch_(stage.pitch),
        rows_(rows) {}

  __device__ __forceinline__ Strided<T*, int> row(int index) const {
    if (job_.plan.columns) return {copy_, index, pitch_};
    return {copy_, index * job_.problem.classes, 1};
  }

  __device__ __forceinline__ void load(const Operand& array, int64_t offset) const {
    for_each_part(
        array, offset, [](T* copy, T* pack) { copy_async(copy, pack); },
        [&](T* copy, T* run, int length, int lane, int lanes) {
          stage_run(copy, run, length, array, kPackBytes, lane, lanes);
        });
  }

  __device__ __forceinline__ void store(const Operand& array, int64_t offset) const {
    for_each_part(
        array, offset,
        [](T* copy, T* to) {
          Pack<T> pack;
          pack.load_aligned(copy);
          pack.store_aligned(to);
        },
        [](T* copy, T* run, int length, int lane, int lanes) {
          unstage_run(run, copy, length, lane, lanes);
        });
  }

 private:
  // Visits packs, if every run consists of whole, aligned ones. Otherwise it visits runs, which is
  // slower.
  template <class VisitPack, class VisitRun>
  __device__ __forceinline__ void for_each_part(const Operand& array, int64_t offset,
                                                const VisitPack& visit_pack,
                                                const VisitRun& visit_run) const {
    const Plan& plan = job_.plan;
    const int classes = job_.problem.classes;
    const int runs = plan.columns ? classes : 1;
    const int length = plan.columns ? rows_ : rows_ * classes;
    const int lanes = 1 << plan.run_lane_bits;
    const int lane = threadIdx.x & (lanes - 1);
    const int runs_at_once = plan.threads >> plan.run_lane_bits;
    int run = threadIdx.x >> plan.run_lane_bits;
    T* copy = copy_ + run * pitch_;
    T* global = array.as<T>() + offset + run * array.class_stride;
    const int strides = plan.columns ? pitch_ | static_cast<int>(array.class_stride) : 0;
    const bool whole = (strides | length) % kPackSize<T> == 0 &&
                       (misalignment(copy_) | misalignment(array.as<T>() + offset)) == 0;
    const auto for_each_run = [&](const auto& visit) {
      XENT_NO_UNROLL
      for (; run < runs; run += runs_at_once) {
        visit();
        copy += runs_at_once * pitch_;
        global += runs_at_once * array.class_stride;
      }
    };
    if (whole) {
      for_each_run([&] {
        XENT_NO_UNROLL
        for (int i = lane * kPackSize<T>; i < length; i += lanes * kPackSize<T>) {
          visit_pack(copy + i, global + i);
        }
      });
    } else {
      for_each_run([&] { visit_run(copy, global, length, lane, lanes); });
    }
  }

  const Job& job_;
  T* copy_;
  int pitch_;
  int rows_;
};

// With Span::kThread, each thread has its own rows.
template <class V, Span kSpan>
__global__ void __launch_bounds__(kMaxThreads) tiled_rows(const __grid_constant__ Job job) {
  using Logit = typename V::Logit;
  using Target = typename V::Target;
  const Problem& problem = job.problem;
  const Plan& plan = job.plan;
  const Axis& inner = problem.layout.axes[0];

  Team<kSpan> team(plan);
  const Formula<typename V::Loss, typename V::Acc> formula(problem);
  Output<typename V::Acc> output;
  Totals totals;

  wait_for_prior_kernel();
  // Exits early after a right guess. Other passes read the state once the copies are in flight.
  if (problem.pass == Pass::kGradientUnlessGuessed && !output.of(problem).wanted) return;

  // A tile stays within one line of the innermost axis, where rows are evenly spaced.
  for (int64_t step = team.cluster(); step < plan.steps; step += plan.clusters) {
    const int64_t line = problem.layout.rank == 1 ? 0 : step / plan.tiles_per_line;
    const int64_t start = (step - line * plan.tiles_per_line) * plan.tile_rows;
    const int rows = static_cast<int>(min(int64_t{plan.tile_rows}, inner.size - start));
    const int64_t first_row = line * inner.size + start;
    const Offsets origin = problem.layout.locate(first_row);

    const Tile<Logit> logits(job, problem.logits.as<Logit>() + origin.logits, plan.logits, rows);
    const Tile<Target> targets(job, problem.target.as<Target>() + origin.target, plan.target, rows);
    logits.load(problem.logits, origin.logits);
    if (reads_targets<typename V::Loss>(problem)) targets.load(problem.target, origin.target);
    const auto label_of = [&](int index) {
      return fetch_label<V>(problem, origin.target + index * inner.strides.target, index < rows);
    };
    int64_t label = label_of(team.index());
    output = output.of(problem);
    wait_for_copies();
    __syncthreads();

    XENT_NO_UNROLL
    for (int first = 0; first < rows; first += team.per_block()) {
      const int index = first + team.index();
      Row<V> row(job, formula, output, first_row + index, index < rows, label);
      label = label_of(index + team.per_block());
      const Strided<Logit*, int> own = logits.row(index);
      const auto walk =
          element_walk<V>(problem, own, targets.row(index), own, team.lane(), team.lanes());
      row.prepare(own.array + own.start, own.stride);
      constexpr bool kMasksLabel =
          kSpan == Span::kThread && V::Loss::kMayHaveLabels && V::Loss::kOutputIsScaledTerm;
      if constexpr (kMasksLabel) row.mask_label(own.array + own.start, own.stride);
      walk.template absorb<kMasksLabel>(row);
      row.finish(team, totals);
      walk.write_output(row, false);
    }

    __syncthreads();
    if (!output.wanted) continue;
    logits.store(problem.output, origin.output);
    // The next tile's copies must not land on what another thread has yet to store.
    if (step + plan.clusters < plan.steps) __syncthreads();
  }
  reduce_loss(job, team, totals);
}

}  // namespace xent::cuda
