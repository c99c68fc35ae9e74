// Walks a row one element at a time, at any stride, in global or in shared memory.
#pragma once

#include "cuda/row.cuh"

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

  // Enough loads in flight to hide their latency. The remainder goes in smaller batches, since a
  // short row would otherwise be mostly padding.
  static constexpr int kBatch = V::kProfile == Profile::kGeneral || sizeof(Acc) == 8 ? 4 : 8;
  static constexpr int kLastBatch = kBatch / 2;

  const Problem& problem;
  Logits logits;
  Targets targets;
  Outputs outputs;
  int lane;
  int lanes;

  __device__ __forceinline__ void absorb(Row<V>& row) const {
    if (!row.kept()) return;
    for_each_batch([&](const auto& batch, int, auto) { row.absorb(batch); });
  }

  __device__ __forceinline__ void write_output(const Row<V>& row, bool accumulate) const {
    if (!row.writes()) return;
    if (!row.kept()) {
      for (int i = lane; i < problem.classes; i += lanes) {
        write(outputs.array, outputs.offset(i), Acc{0});
      }
      return;
    }
    for_each_batch([&](const auto& batch, int first, auto whole) {
      constexpr bool kWhole = decltype(whole)::value;
      constexpr int kCount = kWhole ? kBatch : kLastBatch;
      Acc values[kCount];
      row.output(batch, first, lanes, values);
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const int index = first + i * lanes;
        if (!kWhole && index >= problem.classes) break;
        if (accumulate) values[i] += read<Acc>(outputs.array, outputs.offset(index));
        write(outputs.array, outputs.offset(index), values[i]);
      }
    });
  }

 private:
  __device__ __forceinline__ Element<Acc> load(int index) const {
    auto element = Element<Acc>::of(read<Acc>(logits.array, logits.offset(index)));
    if (reads_targets<V::kProfile>(problem)) {
      element.target = read<Acc>(targets.array, targets.offset(index));
    }
    if (reads_weights<V::kProfile>(problem)) {
      element.weight = static_cast<const Acc*>(problem.weight)[index];
    }
    return element;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_batch(const Visit& visit) const {
    int first = lane;
    XENT_NO_UNROLL
    for (; first + (kBatch - 1) * lanes < problem.classes; first += kBatch * lanes) {
      Element<Acc> batch[kBatch];
      XENT_UNROLL
      for (int i = 0; i < kBatch; ++i) batch[i] = load(first + i * lanes);
      visit(batch, first, std::true_type{});
    }
    XENT_NO_UNROLL
    for (; first < problem.classes; first += kLastBatch * lanes) {
      Element<Acc> batch[kLastBatch];
      XENT_UNROLL
      for (int i = 0; i < kLastBatch; ++i) {
        const int index = first + i * lanes;
        batch[i] = index < problem.classes ? load(index) : Element<Acc>::padding();
      }
      visit(batch, first, std::false_type{});
    }
  }
};

template <class V, class Logits, class Targets, class Outputs>
__device__ __forceinline__ ElementWalk<V, Logits, Targets, Outputs> element_walk(
    const Problem& problem, Logits logits, Targets targets, Outputs outputs, int lane, int lanes) {
  return {problem, logits, targets, outputs, lane, lanes};
}

}  // namespace xent::cuda
