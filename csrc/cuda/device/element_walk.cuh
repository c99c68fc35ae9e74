// Walks a row one element at a time, at any stride, in global or in shared memory.
#pragma once

#include "cuda/device/row_pair.cuh"

namespace xent::cuda {

// `Array` is a pointer or an AnyArray; `Index` is as wide as the offsets need.
template <class Array, class Index>
struct Strided {
  Array array;
  Index start;
  Index stride;

  __device__ __forceinline__ Index offset(int index) const { return start + index * stride; }
};

template <class V, class Logits, class Targets, class Outputs>
struct ElementWalk {
  using Acc = typename V::Acc;

  // Enough loads in flight to hide their latency.
  static constexpr int kBatch = V::Loss::kHasRunTimeOptions || sizeof(Acc) == 8 ? 4 : 8;

  const Problem& problem;
  Logits logits;
  Targets targets;
  Outputs outputs;
  int lane;
  int lanes;

  template <bool kLabelIsMasked = false>
  __device__ __forceinline__ void absorb(RowOf<V>& row) const {
    if (!row.sums()) return;
    for_each_batch<kBatch>(lane, [&](const auto& batch, int first) {
      row.template absorb<kLabelIsMasked>(batch, first, lanes);
    });
  }

  __device__ __forceinline__ void write_output(const Row<V>& row, bool accumulate) const {
    if (!row.writes()) return;
    if (!row.kept()) return write_zeros();
    const auto old = [&](int index) { return read<Acc>(outputs.array, outputs.offset(index)); };
    const bool has_label = row.label() >= 0 && (row.label() & (lanes - 1)) == lane;
    Acc label_output = row.label_output();
    if (has_label && accumulate) label_output += old(row.label());

    for_each_batch<kBatch>(lane, [&](const auto& batch, int index) {
      XENT_UNROLL
      for (const Element<Acc>& element : batch) {
        store(index, accumulate ? row.output(element) + old(index) : row.output(element));
        index += lanes;
      }
    });
    if (has_label) store(row.label(), label_output);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_batch(const Visit& visit) const {
    for_each_batch<kBatch>(lane, visit);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_element(const Visit& visit) const {
    XENT_NO_UNROLL
    for (int index = lane; index < problem.classes; index += lanes) {
      const Element<Acc> batch[] = {load(index)};
      visit(batch, index);
    }
  }

  // Writes the outputs of a batch that `for_each_batch` has visited.
  template <int kCount>
  __device__ __forceinline__ void store(int first, const Acc (&values)[kCount]) const {
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) store(first + i * lanes, values[i]);
  }

  __device__ __forceinline__ void write_zeros() const {
    XENT_NO_UNROLL
    for (int i = lane; i < problem.classes; i += lanes) store(i, 0);
  }

 private:
  __device__ __forceinline__ void store(int index, Acc value) const {
    write(outputs.array, outputs.offset(index), value);
  }

  __device__ __forceinline__ Element<Acc> load(int index) const {
    auto element = Element<Acc>::of(read<Acc>(logits.array, logits.offset(index)));
    if (reads_targets<typename V::Loss>(problem)) {
      element.target = read<Acc>(targets.array, targets.offset(index));
    }
    if (reads_weights<typename V::Loss>(problem)) element.weight = V::weights(problem)[index];
    return element;
  }

  // Visits the rest of the row in batches of half the size, then a quarter, and so on. With one
  // size, a short row would be mostly padding.
  template <int kCount, class Visit>
  __device__ __forceinline__ void for_each_batch(int first, const Visit& visit) const {
    XENT_NO_UNROLL
    while (first + (kCount - 1) * lanes < problem.classes) {
      Element<Acc> batch[kCount];
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) batch[i] = load(first + i * lanes);
      visit(batch, first);
      first += kCount * lanes;
      if (kCount < kBatch) break;
    }
    if constexpr (kCount > 1) for_each_batch<kCount / 2>(first, visit);
  }
};

template <class V, class Logits, class Targets, class Outputs>
__device__ __forceinline__ ElementWalk<V, Logits, Targets, Outputs> element_walk(
    const Problem& problem, Logits logits, Targets targets, Outputs outputs, int lane, int lanes) {
  return {problem, logits, targets, outputs, lane, lanes};
}

}  // namespace xent::cuda
