// The instances of the GEMM with the loss's epilogue. Two files compile them, to share the time.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/kernel.cuh"

namespace xent::cuda {

template <Profile kProfile, Stored kStored>
const void* instance() {
  return reinterpret_cast<const void*>(linear_gemm<LossEpilogue<kProfile, kStored>>);
}

template <Stored kStored>
const void* instance_for(Profile profile) {
  switch (profile) {
    case Profile::kScaled: return instance<Profile::kScaled, kStored>();
    case Profile::kCapped: return instance<Profile::kCapped, kStored>();
    case Profile::kStats: return instance<Profile::kStats, kStored>();
    case Profile::kLogProbs: return instance<Profile::kLogProbs, kStored>();
    case Profile::kCappedLogProbs: return instance<Profile::kCappedLogProbs, kStored>();
    case Profile::kSmoothed: return instance<Profile::kSmoothed, kStored>();
    default: return instance<Profile::kFull, kStored>();
  }
}

const void* tail_kernel(Profile profile);

}  // namespace xent::cuda
