// Copies runs of elements between global and shared memory.
#pragma once

#include "core/problem.h"
#include "cuda/device/pack.cuh"
#include "cuda/device/ptx.cuh"

namespace xent::cuda {

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

// Returns where in `stage` a copy of `run` must start, to be as misaligned as `run` is.
template <class T>
__device__ __forceinline__ T* place_like(const T* run, T* stage, int alignment) {
  return reinterpret_cast<T*>(reinterpret_cast<char*>(stage) + misalignment(run, alignment));
}

// Starts an asynchronous copy of a run of `array`. The partial packs at its ends are copied whole,
// so `to` needs room for them. Only at the ends of the whole array does it copy single elements,
// since those loads block.
template <class T>
__device__ __forceinline__ void stage_run(T* to, const T* from, int length, const Operand& array,
                                          int alignment, int lane, int lanes) {
  const auto* source = reinterpret_cast<const char*>(from);
  auto* copy = reinterpret_cast<char*>(to);
  int begin = -misalignment(from);
  int end = length * static_cast<int>(sizeof(T));
  if (((begin | end) & (kPackBytes - 1)) != 0 &&
      (from < array.as<T>() + kPackSize<T> ||
       from + length + kPackSize<T> > array.as<T>() + array.extent)) {
    const Peeled<T> run(from, length, kPackBytes);
    XENT_NO_UNROLL
    for (int i = lane; i < run.loose; i += lanes) to[run.loose_index(i)] = from[run.loose_index(i)];
    begin = run.head * static_cast<int>(sizeof(T));
    end = begin + run.packs * kPackBytes;
  }
  const int step = lanes * kPackBytes;
  int at = lane * kPackBytes - misalignment(from, alignment);
  if (at < begin) at += step;
  XENT_NO_UNROLL
  for (; at < end; at += 4 * step) {
    XENT_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (at + i * step < end) copy_async(copy + at + i * step, source + at + i * step);
    }
  }
}

template <class T>
__device__ __forceinline__ void unstage_run(T* to, const T* from, int length, int lane, int lanes) {
  const Peeled<T> run(to, length, kPackBytes);
  XENT_NO_UNROLL
  for (int i = lane; i < run.loose; i += lanes) to[run.loose_index(i)] = from[run.loose_index(i)];
  XENT_NO_UNROLL
  for (int i = lane; i < run.packs; i += lanes) {
    Pack<T> pack;
    pack.load(from + run.pack_start(i));
    pack.store_aligned(to + run.pack_start(i));
  }
}

}  // namespace xent::cuda
