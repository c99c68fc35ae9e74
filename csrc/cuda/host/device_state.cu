#include "cuda/host/device_state.cuh"

#include <mutex>
#include <unordered_map>

#include "cuda/host/once.h"
#include "cuda/host/runtime.cuh"

namespace xent::cuda {
namespace {

constexpr int kCounters = 16384;

__device__ GuessSlot guesses[kGuessSlots];
__device__ unsigned counters[kCounters];

struct DeviceState {
  Once found;
  GuessSlot* guesses = nullptr;
  unsigned* counters = nullptr;

  std::mutex mutex;
  int counters_taken = 0;
  std::unordered_map<unsigned long long, unsigned*> counter_of_stream;

  unsigned* take_counter() {
    return counters_taken < kCounters ? counters + counters_taken++ : nullptr;
  }
};

DeviceState& state_of(int device) {
  static DeviceState all[kMaxDevices];
  DeviceState& state = all[device];
  state.found.call([&] {
    const AllowedUnderCapture allowed;
    check(cudaGetSymbolAddress(reinterpret_cast<void**>(&state.guesses), guesses), "load its code");
    check(cudaGetSymbolAddress(reinterpret_cast<void**>(&state.counters), counters),
          "load its code");
  });
  return state;
}

}  // namespace

GuessSlot* guess_slot(const Problem& problem, int device) {
  return state_of(device).guesses + guess_slot_of(problem);
}

unsigned* arrival_counter(int device, cudaStream_t stream) {
  DeviceState& state = state_of(device);
  const std::lock_guard lock(state.mutex);
  // A graph may be replayed on any stream, at any time, so each launch in one keeps its own.
  if (is_capturing(stream)) return state.take_counter();
  unsigned long long id = 0;  // unlike the handle, never reused
  check(cudaStreamGetId(stream, &id), "query the stream");
  const auto known = state.counter_of_stream.find(id);
  if (known != state.counter_of_stream.end()) return known->second;
  unsigned* counter = state.take_counter();
  if (counter != nullptr) state.counter_of_stream[id] = counter;
  return counter;
}

}  // namespace xent::cuda
