// The kernel for small problems, where the time is that of one thread's chain of waits. Every load
// starts at once, a row stays in its team's registers, and each block does for itself what launches
// before the walk do for a large problem.
#pragma once

#include "cuda/counting.cuh"
#include "cuda/holding.cuh"

namespace xent::cuda {

// Another stream may change the guess between two blocks' reads, so each notes its own. A pass that
// guesses leaves no partial weights, and their room is free.
__device__ __forceinline__ double* guesses_of_blocks(const Problem& problem) {
  return problem.partial_weights();
}

// The whole cluster must call it, and gets one answer.
template <Span kSpan>
__device__ __forceinline__ State check_guess_of_cluster(const Job& job, const Team<kSpan>& team) {
  const Problem& problem = job.problem;
  double* guesses = guesses_of_blocks(problem) + blockIdx.x - team.rank();
  GuessSlot slot = *job.guess;
  const double guess = guesses[threadIdx.x & (team.blocks() - 1)];
  const double factor = problem.state->factor;
  const double upstream = problem.upstream.at(0);
  State state = check_guess(factor, guess, upstream);
  state.writes_output = __syncthreads_or(state.writes_output);
  if (team.blocks() > 1) cluster_sync();
  slot.observe(upstream);
  if (threadIdx.x == 0) guesses[team.rank()] = state.guess;
  if (threadIdx.x == 0 && blockIdx.x == 0) *job.guess = slot;
  return state;
}

// A team's one row. Constructing it starts the loads.
template <class V, Span kSpan, class Part>
class HeldRow {
 public:
  using Logit = typename V::Logit;
  using Acc = typename V::Acc;

  __device__ __forceinline__ HeldRow(const Job& job, Team<kSpan>& team)
      : job_(job),
        team_(team),
        formula_(job.problem),
        index_(team.cluster() * team.per_block() + team.index()),
        label_(present() ? plain_label(job.problem, index_) : job.problem.ignore_index),
        part_(logits(), start(), present() ? min(start() + job.plan.slice, job.problem.classes) : 0,
              team) {}

  __device__ __forceinline__ Row<V> summed() {
    Row<V> row(job_, formula_, output_, index_, present(), label_);
    row.fetch(logits(), 1);
    row.share_max(part_.max(), team_);
    part_.add_to(row);
    row.share_sums(team_);
    return row;
  }

  __device__ __forceinline__ void write_output(Row<V>& row, const Output<Acc>& output) const {
    if (!output.wanted) return;
    row.rescale(output.scale);
    part_.write_output(row, job_.problem.output.template as<Logit>() + index_ * strides().output);
  }

 private:
  __device__ __forceinline__ bool present() const { return index_ < job_.problem.rows; }
  __device__ __forceinline__ int start() const { return team_.rank() * job_.plan.slice; }
  __device__ __forceinline__ const Offsets& strides() const {
    return job_.problem.layout.axes[0].strides;
  }

  __device__ __forceinline__ const Logit* logits() const {
    return job_.problem.logits.template as<Logit>() + index_ * strides().logits;
  }

  const Job& job_;
  Team<kSpan>& team_;
  const Formula<V::kProfile, Acc> formula_;
  const Output<Acc> output_{};  // not known until the row has been summed
  const int index_;
  const int64_t label_;
  const Part part_;
};

// Forward and backward are compiled apart, since each jump over unused code waits for L2.
template <class V, Span kSpan, class Part>
__global__ void __launch_bounds__(kMostHoldingThreads, 1)
    held_forward(const __grid_constant__ Job job) {
  using Acc = typename V::Acc;
  const Problem& problem = job.problem;
  Team<kSpan> team(job.plan);
  __shared__ uint4 room;  // a shared variable cannot have a constructor
  auto& slot = reinterpret_cast<GuessSlot&>(room);

  join_launch_chain();
  team.open();
  const GuessSlot own_slot = *job.guess;
  HeldRow<V, kSpan, Part> held(job, team);
  double counted = 0;
  if (gridDim.x > 1 && problem.mean_needs_labels()) {
    counted = weigh_share<Acc, 4, int>(problem, threadIdx.x, blockDim.x,
                                       [&](int row) { return plain_label(problem, row); });
  }
  if (threadIdx.x == 0) slot = own_slot;

  Row<V> row = held.summed();
  Totals totals = team.leads() ? Totals{row.conclude(), row.weight()} : Totals{};
  totals = sum_over_block<true>({totals.loss, gridDim.x > 1 ? counted : totals.weight});

  const State state = begin_forward(problem, totals.weight, slot);
  if (threadIdx.x == 0) guesses_of_blocks(problem)[blockIdx.x] = state.guess;
  if (threadIdx.x == 0 && blockIdx.x == 0) problem.state->factor = state.factor;
  if (team.rank() == 0 && hand_in(job, team.cluster(), totals, false)) {
    write_reduced_loss(problem, totals.loss, state.factor);
  }
  held.write_output(row, Output<Acc>::of(state));
}

template <class V, Span kSpan, class Part>
__global__ void __launch_bounds__(kMostHoldingThreads, 1)
    held_backward(const __grid_constant__ Job job) {
  using Acc = typename V::Acc;
  Team<kSpan> team(job.plan);
  join_launch_chain();
  const auto output = job.problem.pass == Pass::kGradientUnlessGuessed
                          ? Output<Acc>::of(check_guess_of_cluster(job, team))
                          : Output<Acc>::of(job.problem);
  if (!XENT_SELDOM(output.wanted)) return;

  team.open();
  HeldRow<V, kSpan, Part> held(job, team);
  Row<V> row = held.summed();
  held.write_output(row, output);
}

}  // namespace xent::cuda
