// Walks a contiguous slice of a row in 16-byte packs, in global or in shared memory.
#pragma once

#include "cuda/device/pack.cuh"
#include "cuda/device/row_pair.cuh"

namespace xent::cuda {

// `kDepth` is how many packs a thread loads before it uses the first.
template <class V, int kDepth>
struct PackWalk {
  using Logit = typename V::Logit;
  using Target = typename V::Target;
  using Acc = typename V::Acc;
  static constexpr int kSize = kPackSize<Logit>;

  const Problem& problem;
  const Logit* logits;  // the slice's first
  const Target* targets;
  int first_class;
  int length;
  int alignment;
  int lane;
  int lanes;

  // The packs follow the logits' alignment, so the order of the sums depends on nothing else.
  __device__ __forceinline__ void absorb(RowOf<V>& row) const {
    if (!row.sums()) return;
    const Peeled<Logit> run(logits, length, alignment);
    if (others_are_plain(run)) {
      absorb_packs<true>(row, run);
    } else {
      absorb_packs<false>(row, run);
    }
    for_each_loose(
        run, [&](const auto& batch, int index) { row.absorb(batch, first_class + index, 1); });
  }

  // Returns the largest logit and the largest target among this thread's elements.
  __device__ __forceinline__ Element<Acc> largest() const {
    const Peeled<Logit> run(logits, length, alignment);
    Loaded<1> largest{{Pack<Logit>::filled(-INFINITY)}, {Pack<Target, kSize>::filled(-INFINITY)}};
    for_each_loaded(run, [&](const Loaded<1>& loaded, int /*pack*/) {
      largest.logits[0].cover(loaded.logits[0]);
      largest.targets[0].cover(loaded.targets[0]);
    });
    Element<Acc> result{Pack<Logit>::max(largest.logits),
                        Pack<Target, kSize>::max(largest.targets)};
    for_each_loose(run, [&](const auto& batch, int /*index*/) {
      result = {Math<Acc>::max(batch[0].logit, result.logit),
                Math<Acc>::max(batch[0].target, result.target)};
    });
    return result;
  }

  // Calls `visit(batch, index)` with every element. These packs follow the logits' alignment too,
  // since a visit may add to a sum.
  template <class Visit>
  __device__ __forceinline__ void for_each_batch(const Visit& visit) const {
    const Peeled<Logit> run(logits, length, alignment);
    for_each_loaded(run, [&](const Loaded<1>& loaded, int pack) {
      for_each_pack<true>(loaded, run, pack, visit);
    });
    for_each_loose(run, visit);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_element(const Visit& visit) const {
    XENT_NO_UNROLL
    for (int index = lane; index < length; index += lanes) {
      const Element<Acc> batch[] = {load_element(index)};
      visit(batch, index);
    }
  }

  // Writes the outputs of a batch that `for_each_batch` has visited.
  template <int kCount>
  __device__ __forceinline__ void store(int index, const Acc (&values)[kCount],
                                        Logit* output) const {
    if constexpr (kCount == kSize) {
      const auto pack = Pack<Logit>::rounded(values);
      const bool is_aligned = misalignment(output) == misalignment(logits);
      XENT_SELDOM(!is_aligned) ? pack.store_singly(output + index)
                               : pack.store_aligned(output + index);
    } else {
      write(output, index, values[0]);
    }
  }

  __device__ __forceinline__ void write_zeros(Logit* output) const {
    write_zeros(Peeled<Logit>(output, length, alignment), output);
  }

  // The packs follow the output's alignment.
  __device__ __forceinline__ void write_output(const Row<V>& row, Logit* output) const {
    if (!row.writes()) return;
    const Peeled<Logit> run(output, length, alignment);
    if (!row.kept()) return write_zeros(run, output);

    // The thread that writes the label's pack writes the label, so that the two stores keep order.
    const int label = row.label() - first_class;
    const bool has_label =
        label >= 0 && label < length && (run.number_of(label) & (lanes - 1)) == lane;
    const Acc old = has_label && problem.accumulate ? read<Acc>(output, label) : 0;

    if (!problem.accumulate && misalignment(logits + run.head) == 0 && others_are_plain(run)) {
      write_packs<true, kDepth>(row, run, output);
    } else {
      write_packs<false, (kDepth + 1) / 2>(row, run, output);
    }
    XENT_NO_UNROLL
    for (int i = lane; i < run.loose; i += lanes) {
      const int index = run.loose_index(i);
      const Acc value = row.output(load_element(index));
      write(output, index, problem.accumulate ? value + read<Acc>(output, index) : value);
    }
    if (has_label) write(output, label, old + row.label_output());
  }

 private:
  // The fast loops read class weights only if the loss type always has them.
  template <bool kPlain>
  __device__ __forceinline__ bool has_weights() const {
    return kPlain ? V::Loss::kAlwaysReadsWeights : reads_weights<typename V::Loss>(problem);
  }

  __device__ __forceinline__ const Acc* weights() const {
    return V::weights(problem) + first_class;
  }

  // Whether the loops may take the targets and the weights without looking at their alignment.
  __device__ __forceinline__ bool others_are_plain(const Peeled<Logit>& run) const {
    if (reads_targets<typename V::Loss>(problem) && misalignment(targets + run.head) != 0)
      return false;
    return has_weights<true>() ? misalignment(weights() + run.head) == 0 : !has_weights<false>();
  }

  template <bool kAligned, class T>
  static __device__ __forceinline__ void load(Pack<T, kSize>& pack, const T* from) {
    kAligned ? pack.load_aligned(from) : pack.load(from);
  }

  template <int kPacks>
  struct Loaded {
    Pack<Logit> logits[kPacks];
    Pack<Target, kSize> targets[kPacks];
  };

  // Past the row's end it loads the last pack again, which costs less than a branch and does not
  // change the max.
  template <bool kLogitsAligned, bool kPlain, int kPacks>
  __device__ __forceinline__ Loaded<kPacks> load_packs(const Peeled<Logit>& run, int first) const {
    Loaded<kPacks> loaded;
    XENT_UNROLL
    for (int d = 0; d < kPacks; ++d) {
      const int index = run.pack_start(d == 0 ? first : min(first + d * lanes, run.packs - 1));
      load<kLogitsAligned>(loaded.logits[d], logits + index);
      if (reads_targets<typename V::Loss>(problem))
        load<kPlain>(loaded.targets[d], targets + index);
    }
    return loaded;
  }

  template <bool kPlain, int kPacks, class Visit>
  __device__ __forceinline__ void for_each_pack(const Loaded<kPacks>& loaded,
                                                const Peeled<Logit>& run, int first,
                                                const Visit& visit) const {
    XENT_UNROLL
    for (int d = 0; d < kPacks; ++d) {
      if (d > 0 && first + d * lanes >= run.packs) break;
      const int index = run.pack_start(first + d * lanes);
      Element<Acc> batch[kSize];
      XENT_UNROLL
      for (int i = 0; i < kSize; ++i) {
        batch[i] = Element<Acc>::of(loaded.logits[d][i]);
        if (reads_targets<typename V::Loss>(problem)) batch[i].target = loaded.targets[d][i];
      }
      if (has_weights<kPlain>()) {
        Pack<Acc, kSize> pack;
        load<kPlain>(pack, weights() + index);
        XENT_UNROLL
        for (int i = 0; i < kSize; ++i) batch[i].weight = pack[i];
      }
      visit(batch, index);
    }
  }

  template <bool kPlain>
  __device__ __forceinline__ void absorb_packs(RowOf<V>& row, const Peeled<Logit>& run) const {
    constexpr int kPacks = kPlain ? kDepth : (kDepth + 1) / 2;
    XENT_NO_UNROLL
    for (int first = lane; first < run.packs; first += kPacks * lanes) {
      const auto loaded = load_packs<true, kPlain, kPacks>(run, first);
      if constexpr (V::Loss::kComparesRows) {
        row.make_room_for(Pack<Logit>::max(loaded.logits),
                          Pack<Target, kSize>::max(loaded.targets));
      } else {
        row.make_room_for(Pack<Logit>::max(loaded.logits));
      }
      for_each_pack<kPlain>(loaded, run, first, [&](const auto& batch, int index) {
        row.add(batch, first_class + index);
      });
    }
  }

  // Goes backwards, since the end of the row was read last and is the likeliest to be in the cache.
  template <bool kPlain, int kPacks>
  __device__ __forceinline__ void write_packs(const Row<V>& row, const Peeled<Logit>& run,
                                              Logit* output) const {
    const int round = kPacks * lanes;
    XENT_NO_UNROLL
    for (int first = ((run.packs - 1 - lane) & -round) + lane; first >= 0; first -= round) {
      const auto loaded = load_packs<kPlain, kPlain, kPacks>(run, first);
      for_each_pack<kPlain>(loaded, run, first, [&](const auto& batch, int index) {
        Acc values[kSize];
        row.outputs(batch, values);
        if (!kPlain && problem.accumulate) {
          Pack<Logit> old;
          old.load_aligned(output + index);
          XENT_UNROLL
          for (int i = 0; i < kSize; ++i) values[i] += old[i];
        }
        Pack<Logit>::rounded(values).store_aligned(output + index);
      });
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_loaded(const Peeled<Logit>& run,
                                                  const Visit& visit) const {
    const auto loop = [&](auto is_plain) {
      XENT_NO_UNROLL
      for (int pack = lane; pack < run.packs; pack += lanes) {
        visit(load_packs<true, decltype(is_plain)::value, 1>(run, pack), pack);
      }
    };
    others_are_plain(run) ? loop(std::true_type{}) : loop(std::false_type{});
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_loose(const Peeled<Logit>& run,
                                                 const Visit& visit) const {
    XENT_NO_UNROLL
    for (int i = lane; i < run.loose; i += lanes) {
      const int index = run.loose_index(i);
      const Element<Acc> batch[] = {load_element(index)};
      visit(batch, index);
    }
  }

  __device__ __forceinline__ Element<Acc> load_element(int index) const {
    auto element = Element<Acc>::of(read<Acc>(logits, index));
    if (reads_targets<typename V::Loss>(problem)) element.target = read<Acc>(targets, index);
    if (has_weights<false>()) element.weight = weights()[index];
    return element;
  }

  __device__ __forceinline__ void write_zeros(const Peeled<Logit>& run, Logit* output) const {
    XENT_NO_UNROLL
    for (int pack = lane; pack < run.packs; pack += lanes) {
      Pack<Logit>{}.store_aligned(output + run.pack_start(pack));
    }
    XENT_NO_UNROLL
    for (int i = lane; i < run.loose; i += lanes) output[run.loose_index(i)] = Logit{};
  }
};

}  // namespace xent::cuda
