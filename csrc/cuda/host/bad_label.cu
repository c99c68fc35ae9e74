#include "cuda/host/bad_label.h"

#include <atomic>
#include <mutex>

#include "cuda/host/run.h"
#include "cuda/host/runtime.cuh"

namespace xent::cuda {
namespace {

__device__ int claimed;

std::mutex mutex;
BadLabelChannel channels[kMaxDevices];
std::atomic<BadLabelSlot*> slots[kMaxDevices];
std::atomic<int> devices_in_use{0};

bool is_full(int device) {
  const volatile BadLabelSlot* slot = slots[device].load(std::memory_order_acquire);
  return slot != nullptr && slot->full != 0;
}

class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "find the current device");
    if (previous_ != device_) check(cudaSetDevice(device_), "select a device");
  }
  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  int device_;
  int previous_ = 0;
};

}  // namespace

BadLabelChannel bad_label_channel(int device) {
  if (slots[device].load(std::memory_order_acquire) != nullptr) return channels[device];
  const std::lock_guard lock(mutex);
  BadLabelChannel& channel = channels[device];
  if (channel.slot == nullptr) {
    const AllowedUnderCapture allowed;
    check(cudaGetSymbolAddress(reinterpret_cast<void**>(&channel.claimed), claimed),
          "load its code");
    check(cudaHostAlloc(&channel.slot, sizeof(BadLabelSlot), cudaHostAllocMapped),
          "pin host memory");
    *channel.slot = {};
    slots[device].store(channel.slot, std::memory_order_release);
    if (devices_in_use <= device) devices_in_use = device + 1;
  }
  return channel;
}

bool has_bad_label() {
  for (int device = 0; device < devices_in_use; ++device) {
    if (is_full(device)) return true;
  }
  return false;
}

std::optional<BadLabel> take_bad_label(bool synchronize, void* (*current_stream)(int32_t device)) {
  const std::lock_guard lock(mutex);
  for (int device = 0; device < devices_in_use; ++device) {
    const BadLabelChannel& channel = channels[device];
    if (channel.slot == nullptr || !(synchronize || is_full(device))) continue;
    const OnDevice on_device(device);
    if (synchronize) check(cudaDeviceSynchronize(), "wait for the device");
    const auto stream = static_cast<cudaStream_t>(current_stream(device));
    if (!is_full(device) || is_capturing(stream)) continue;
    std::atomic_thread_fence(std::memory_order_acquire);
    // No kernel writes the slot while it is claimed.
    const BadLabel report = channel.slot->report;
    channel.slot->full = 0;
    // In stream order, or the kernels still queued would report their other bad labels. The host
    // must not wait for them: they may wait for a receive whose sender waits for this thread.
    check(cudaMemsetAsync(channel.claimed, 0, sizeof(int), stream), "reset its bad-label report");
    if (synchronize) check(cudaStreamSynchronize(stream), "wait for the device");
    return report;
  }
  return std::nullopt;
}

}  // namespace xent::cuda
