#include "cuda/statics.cuh"

#include <mutex>
#include <unordered_map>

#include "cuda/runtime.cuh"

namespace xent::cuda {
namespace {

constexpr int kCounters = 16384;

__device__ GuessSlot guesses[kGuessSlots];
__device__ unsigned counters[kCounters];

struct Statics {
  std::once_flag found;
  GuessSlot* guesses = nullptr;
  unsigned* counters = nullptr;

  std::mutex mutex;
  int counters_taken = 0;
  std::unordered_map<unsigned long long, unsigned*> counter_of_stream;

  unsigned* take_counter() {
    return counters_taken < kCounters ? counters + counters_taken++ : nullptr;
  }
};

Statics& statics_of(int device) {
  static Statics all[kMaxDevices];
  Statics& statics = all[device];
  std::call_once(statics.found, [&] {
    const AllowedUnderCapture allowed;
    check(cudaGetSymbolAddress(reinterpret_cast<void**>(&statics.guesses), guesses),
          "load its code");
    check(cudaGetSymbolAddress(reinterpret_cast<void**>(&statics.counters), counters),
          "load its code");
  });
  return statics;
}

}  // namespace

GuessSlot* guess_slot(const Problem& problem, int device) {
  return statics_of(device).guesses + guess_slot_of(problem);
}

unsigned* arrival_counter(int device, cudaStream_t stream) {
  Statics& statics = statics_of(device);
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(stream, &capture), "query the stream");
  const std::lock_guard lock(statics.mutex);
  // A graph may be replayed on any stream, at any time, so each launch in one keeps its own.
  if (capture != cudaStreamCaptureStatusNone) return statics.take_counter();
  unsigned long long id = 0;  // unlike the handle, never reused
  check(cudaStreamGetId(stream, &id), "query the stream");
  const auto known = statics.counter_of_stream.find(id);
  if (known != statics.counter_of_stream.end()) return known->second;
  unsigned* counter = statics.take_counter();
  if (counter != nullptr) statics.counter_of_stream[id] = counter;
  return counter;
}

}  // namespace xent::cuda
