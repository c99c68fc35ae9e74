// Inline PTX, with what older GPUs do where they lack an instruction.
#pragma once

#include <cstdint>

namespace xent::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// Hides from the compiler how a pointer was computed, or it would compute it again for each
// predicated access.
template <class T>
__device__ __forceinline__ T* opaque(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Copies 16 aligned bytes from global to shared memory, without passing through registers.
__device__ __forceinline__ void copy_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
#else
  *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
#endif
}

__device__ __forceinline__ void prefetch_to_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

__device__ __forceinline__ void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Both `global` and `bytes` must be multiples of 16.
__device__ __forceinline__ void prefetch_to_l2([[maybe_unused]] const void* global,
                                               [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
#endif
}

// Waits for this thread's copies. Other threads see them after a barrier.
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Every kernel calls this before it reads memory. With programmatic dependent launch, a kernel may
// start while the one before it still runs. This waits for that one, and lets the next one start.
__device__ __forceinline__ void wait_for_prior_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Counts one of `expected` arrivals, and returns whether it was the last. That one sees what the
// others wrote before they arrived, and leaves the counter at 0.
__device__ __forceinline__ bool arrives_last(unsigned* counter, unsigned expected) {
  unsigned earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(expected - 1)
               : "memory");
  return earlier == expected - 1;
}

// The rest is for clusters, which the planner asks for only where the code was compiled with them.
__device__ __forceinline__ void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

__device__ __forceinline__ void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// Unlike `cluster_arrive` and `cluster_wait`, this orders memory accesses.
__device__ __forceinline__ void cluster_sync() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// An mbarrier counts arrivals, and the bytes that TMA or other blocks store to this one. Unlike a
// cluster barrier it needs no memory fence, which would wait for every load and store in flight.
struct Mbarrier {
  uint64_t state;

#if __CUDA_ARCH__ >= 900
  // One thread calls this, before `cluster_arrive`. Each phase ends after that many `arrivals`.
  __device__ __forceinline__ void init(int arrivals = 1) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // One thread calls this, once in each phase.
  __device__ __forceinline__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives at the mbarrier that block `rank` has in this one's place.
  __device__ __forceinline__ void arrive_at(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map_to_block(this, rank))
                 : "memory");
  }

  __device__ __forceinline__ void arrive_and_expect_at(int rank, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(
                     map_to_block(this, rank)),
                 "r"(bytes)
                 : "memory");
  }

  __device__ __forceinline__ void wait(unsigned phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }

  // Stores to the shared memory of block `rank`, at the offset that `slot` has in this block.
  template <class T>
  __device__ __forceinline__ void store_async(int rank, T* slot, T value) {
    const uint32_t to = map_to_block(slot, rank);
    const uint32_t mbarrier = map_to_block(this, rank);
    if constexpr (sizeof(T) == 4) {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(to),
          "f"(value), "r"(mbarrier)
          : "memory");
    } else {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.f64 [%0], %1, [%2];" ::"r"(to),
          "d"(value), "r"(mbarrier)
          : "memory");
    }
  }

  static __device__ __forceinline__ uint32_t map_to_block(const void* shared, int rank) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(shared)), "r"(rank));
    return address;
  }
#else
  __device__ void init(int = 1) {}
  __device__ void arrive() {}
  __device__ void arrive_at(int) {}
  __device__ void arrive_and_expect(int) {}
  __device__ void arrive_and_expect_at(int, int) {}
  __device__ void wait(unsigned) {}
  template <class T>
  __device__ void store_async(int, T*, T) {}
#endif
};

}  // namespace xent::cuda
