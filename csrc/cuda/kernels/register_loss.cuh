// The loss kernel for small problems with labels. Their time is latency: a launch, and one thread's
// chain of dependent loads. So forward is a single launch, which starts every load at once.
//
// Each team takes one row, and each thread keeps its fragment of that row in registers from the sum
// to the gradient. The mean's denominator would need a launch before this one, so every block
// counts all the labels itself. The last block to finish sums the loss.
//
// Backward is one launch too. It checks the guess and exits, or computes the gradient again.
#pragma once

#include "cuda/device/counting.cuh"
#include "cuda/device/fragments.cuh"

namespace xent::cuda {

// Each block stores the guess that it used, since another stream may change the slot between two
// blocks' reads. A pass that guesses has no partial weights, so it uses their room.
__device__ __forceinline__ double* guesses_of_blocks(const Problem& problem) {
  return problem.partial_weights();
}

// Every thread of the cluster must call this, and all get the same answer.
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

// The one row that a team takes. The constructor starts its loads.
template <class V, Span kSpan, class Fragment>
class RegisterRow {
 public:
  using Logit = typename V::Logit;
  using Acc = typename V::Acc;

  __device__ __forceinline__ RegisterRow(const Job& job, Team<kSpan>& team)
      : job_(job),
        team_(team),
        formula_(job.problem),
        index_(team.cluster() * team.per_block() + team.index()),
        label_(present() ? plain_label(job.problem, index_) : job.problem.ignore_index),
        fragment_(logits(), start(),
                  present() ? min(start() + job.plan.slice, job.problem.classes) : 0, team) {}

  __device__ __forceinline__ Row<V> summed() {
    Row<V> row(job_, formula_, output_, index_, present(), label_);
    row.fetch(logits(), 1);
    row.share_max(fragment_.max(), team_);
    fragment_.add_to(row);
    row.share_sums(team_);
    return row;
  }

  __device__ __forceinline__ void write_output(Row<V>& row, const Output<Acc>& output) const {
    if (!output.wanted) return;
    row.rescale(output.scale);
    fragment_.write_output(row,
                           job_.problem.output.template as<Logit>() + index_ * strides().output);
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
  const Formula<typename V::Loss, Acc> formula_;
  const Output<Acc> output_{};  // not known until the row has been summed
  const int index_;
  const int64_t label_;
  const Fragment fragment_;
};

// Forward and backward are separate kernels, since each jump over unused code is an instruction
// cache miss.
template <class V, Span kSpan, class Fragment>
__global__ void __launch_bounds__(kMaxRegisterThreads, 1)
    register_loss_forward(const __grid_constant__ Job job) {
  using Acc = typename V::Acc;
  const Problem& problem = job.problem;
  Team<kSpan> team(job.plan);
  __shared__ uint4 room;  // a shared variable cannot have a constructor
  auto& slot = reinterpret_cast<GuessSlot&>(room);

  wait_for_prior_kernel();
  team.open();
  const GuessSlot own_slot = *job.guess;
  RegisterRow<V, kSpan, Fragment> in_registers(job, team);
  double counted = 0;
  if (gridDim.x > 1 && problem.mean_needs_labels()) {
    counted = sum_label_weights<Acc, 4, int>(problem, threadIdx.x, blockDim.x,
                                             [&](int row) { return plain_label(problem, row); });
  }
  if (threadIdx.x == 0) slot = own_slot;

  Row<V> row = in_registers.summed();
  Totals totals = team.leads() ? Totals{row.row_results(), row.weight()} : Totals{};
  totals = sum_over_block<true>({totals.loss, gridDim.x > 1 ? counted : totals.weight});

  const State state = begin_forward(problem, totals.weight, slot);
  if (threadIdx.x == 0) guesses_of_blocks(problem)[blockIdx.x] = state.guess;
  if (threadIdx.x == 0 && blockIdx.x == 0) problem.state->factor = state.factor;
  if (team.rank() == 0 && submit_totals(job, team.cluster(), totals, false)) {
    write_reduced_loss(problem, totals.loss, state.factor);
  }
  in_registers.write_output(row, Output<Acc>::of(state));
}

template <class V, Span kSpan, class Fragment>
__global__ void __launch_bounds__(kMaxRegisterThreads, 1)
    register_loss_backward(const __grid_constant__ Job job) {
  using Acc = typename V::Acc;
  Team<kSpan> team(job.plan);
  wait_for_prior_kernel();
  const auto output = job.problem.pass == Pass::kGradientUnlessGuessed
                          ? Output<Acc>::of(check_guess_of_cluster(job, team))
                          : Output<Acc>::of(job.problem);
  if (!XENT_SELDOM(output.wanted)) return;

  team.open();
  RegisterRow<V, kSpan, Fragment> in_registers(job, team);
  Row<V> row = in_registers.summed();
  in_registers.write_output(row, output);
}

}  // namespace xent::cuda
