// The kernel for rows that cannot be read in packs one by one: short rows that follow each other
// in memory, and the columns of an inner class axis. A block copies a tile of them to shared memory
// in packs, turns it into the gradient there, and copies it out in packs.
#pragma once

#include "cuda/element_walk.cuh"
#include "cuda/staging.cuh"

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
    for_each_run(array, offset, [&](T* copy, T* run, int length, int lane, int lanes) {
      stage_run(copy, run, length, array, kPackBytes, lane, lanes);
    });
  }

  __device__ __forceinline__ void store(const Operand& array, int64_t offset) const {
    for_each_run(array, offset, [&](T* copy, T* run, int length, int lane, int lanes) {
      unstage_run(run, copy, length, lane, lanes);
    });
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each_run(const Operand& array, int64_t offset,
                                               const Visit& visit) const {
    const Plan& plan = job_.plan;
    const int classes = job_.problem.classes;
    const int runs = plan.columns ? classes : 1;
    const int length = plan.columns ? rows_ : rows_ * classes;
    const int shift = plan.run_lane_bits;
    XENT_NO_UNROLL
    for (int run = threadIdx.x >> shift; run < runs; run += plan.threads >> shift) {
      visit(copy_ + run * pitch_, array.as<T>() + offset + run * array.class_stride, length,
            threadIdx.x & ((1 << shift) - 1), 1 << shift);
    }
  }

  const Job& job_;
  T* copy_;
  int pitch_;
  int rows_;
};

template <class V>
__global__ void __launch_bounds__(kMaxThreads) tiled_rows(const __grid_constant__ Job job) {
  using Logit = typename V::Logit;
  using Target = typename V::Target;
  const Problem& problem = job.problem;
  const Plan& plan = job.plan;
  const Axis& inner = problem.layout.axes[0];

  join_launch_chain();
  if (guess_was_right(problem)) return;
  Team team(plan);
  Totals totals;

  // A tile stays within one line of the innermost axis, where rows lie evenly.
  for (int64_t step = team.cluster(); step < plan.steps; step += plan.clusters) {
    const int64_t line = problem.layout.rank == 1 ? 0 : step / plan.tiles_per_line;
    const int64_t start = (step - line * plan.tiles_per_line) * plan.tile_rows;
    const int rows = static_cast<int>(min(int64_t{plan.tile_rows}, inner.size - start));
    const Offsets origin = problem.layout.locate(line * inner.size + start);

    const Tile<Logit> logits(job, problem.logits.as<Logit>() + origin.logits, plan.logits, rows);
    const Tile<Target> targets(job, problem.target.as<Target>() + origin.target, plan.target, rows);
    logits.load(problem.logits, origin.logits);
    if (reads_targets<V::kProfile>(problem)) {
      targets.load(problem.target, origin.target);
    } else {
      for (int index = threadIdx.x; index < rows; index += plan.threads) {
        prefetch(problem.target.address(origin.target + index * inner.strides.target));
      }
    }
    const bool writes = writes_output(problem);
    wait_for_copies();
    __syncthreads();

    XENT_NO_UNROLL
    for (int first = 0; first < rows; first += team.per_block()) {
      const int index = first + team.index();
      Row<V> row(job, advance(origin, inner.strides, index), index < rows, team);
      const Strided<Logit*, int> own = logits.row(index);
      const auto walk =
          element_walk<V>(problem, own, targets.row(index), own, team.lane(), plan.lanes);
      row.prepare(own.array + own.start, own.stride);
      walk.absorb(row);
      row.finish(team, totals);
      walk.write_output(row, false);
    }

    __syncthreads();
    if (!writes) continue;
    logits.store(problem.output, origin.output);
    // The next tile's copies must not land on what another thread has yet to store.
    if (step + plan.clusters < plan.steps) __syncthreads();
  }
  publish(problem, plan, team, totals);
}

}  // namespace xent::cuda
