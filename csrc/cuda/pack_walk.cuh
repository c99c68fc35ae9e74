// Walks a contiguous slice of a row in 16-byte packs, in global or in shared memory.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/row.cuh"

namespace xent::cuda {

// `kDepth` is how many packs a thread loads before it uses the first.
template <class V, int kDepth>
struct PackWalk {
  using Logit = typename V::Logit;
  using Target = typename V::Target;
  using Acc = typename V::Acc;
  static constexpr int kSize = kPackSize<Logit>;

  const Problem& problem;
  const Plan& plan;
  const Logit* logits;  // the slice's first
  const Target* targets;
  int first_class;
  int length;
  int lane;

  // The packs follow the logits' alignment, so the order of the sums depends on nothing else.
  __device__ __forceinline__ void absorb(Row<V>& row) const {
    if (!row.kept()) return;
    const Peeled<Logit> run(logits, length, plan.alignment);
    XENT_NO_UNROLL
    for (int pack = lane; pack < run.packs; pack += kDepth * plan.lanes) {
      visit_packs<true>(run, pack, [&](const auto& batch, int) { row.absorb(batch); });
    }
    visit_loose(run, [&](const auto& batch, int) { row.absorb(batch); });
  }

  // The packs follow the output's alignment. Backwards, since the end of the row was read last and
  // is the likeliest to be in the cache.
  __device__ __forceinline__ void write_output(const Row<V>& row, Logit* output) const {
    if (!row.writes()) return;
    const Peeled<Logit> run(output, length, plan.alignment);
    if (!row.kept()) return write_zeros(run, output);

    const int round = kDepth * plan.lanes;
    XENT_NO_UNROLL
    for (int pack = (run.packs & -round) + lane; pack >= 0; pack -= round) {
      visit_packs<false>(run, pack, [&](const auto& batch, int index) {
        Acc values[kSize];
        row.output(batch, first_class + index, 1, values);
        if (problem.accumulate) {
          Pack<Logit> old;
          old.load_aligned(output + index);
          XENT_UNROLL
          for (int i = 0; i < kSize; ++i) values[i] += old[i];
        }
        Pack<Logit>::rounded(values).store_aligned(output + index);
      });
    }
    visit_loose(run, [&](const auto& batch, int index) {
      Acc value[1];
      row.output(batch, first_class + index, 1, value);
      write(output, index, problem.accumulate ? value[0] + read<Acc>(output, index) : value[0]);
    });
  }

 private:
  __device__ __forceinline__ const Acc* weights() const {
    return static_cast<const Acc*>(problem.weight) + first_class;
  }

  template <bool kAligned, class Visit>
  __device__ __forceinline__ void visit_packs(const Peeled<Logit>& run, int first,
                                              const Visit& visit) const {
    Pack<Logit> logit_packs[kDepth];
    Pack<Target, kSize> target_packs[kDepth];
    XENT_UNROLL
    for (int d = 0; d < kDepth; ++d) {
      if (first + d * plan.lanes >= run.packs) break;
      const int index = run.pack_start(first + d * plan.lanes);
      if constexpr (kAligned) {
        logit_packs[d].load_aligned(logits + index);
      } else {
        logit_packs[d].load(logits + index);
      }
      if (reads_targets<V::kProfile>(problem)) target_packs[d].load(targets + index);
    }
    XENT_UNROLL
    for (int d = 0; d < kDepth; ++d) {
      if (first + d * plan.lanes >= run.packs) break;
      const int index = run.pack_start(first + d * plan.lanes);
      Element<Acc> batch[kSize];
      XENT_UNROLL
      for (int i = 0; i < kSize; ++i) {
        batch[i] = Element<Acc>::of(logit_packs[d][i]);
        if (reads_targets<V::kProfile>(problem)) batch[i].target = target_packs[d][i];
      }
      if (reads_weights<V::kProfile>(problem)) {
        Pack<Acc, kSize> weight_pack;
        weight_pack.load(weights() + index);
        XENT_UNROLL
        for (int i = 0; i < kSize; ++i) batch[i].weight = weight_pack[i];
      }
      visit(batch, index);
    }
  }

  template <class Visit>
  __device__ __forceinline__ void visit_loose(const Peeled<Logit>& run, const Visit& visit) const {
    XENT_NO_UNROLL
    for (int i = lane; i < run.loose; i += plan.lanes) {
      const int index = run.loose_index(i);
      Element<Acc> batch[1] = {Element<Acc>::of(read<Acc>(logits, index))};
      if (reads_targets<V::kProfile>(problem)) batch[0].target = read<Acc>(targets, index);
      if (reads_weights<V::kProfile>(problem)) batch[0].weight = weights()[index];
      visit(batch, index);
    }
  }

  __device__ __forceinline__ void write_zeros(const Peeled<Logit>& run, Logit* output) const {
    XENT_NO_UNROLL
    for (int pack = lane; pack < run.packs; pack += plan.lanes) {
      Pack<Logit>{}.store_aligned(output + run.pack_start(pack));
    }
    XENT_NO_UNROLL
    for (int i = lane; i < run.loose; i += plan.lanes) output[run.loose_index(i)] = Logit{};
  }
};

}  // namespace xent::cuda
