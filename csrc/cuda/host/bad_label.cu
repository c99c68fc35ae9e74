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

std::optional<BadLabel> take_bad_label(bool synchronize) {
  const std::lock_guard lock(mutex);
  for (int device = 0; device < devices_in_use; ++device) {
    const BadLabelChannel& channel = channels[device];
    if (channel.slot == nullptr || !(synchronize || is_full(device))) continue;
    // Waits first, or a running kernel would report its other bad labels right after the reset.
    const OnDevice on_device(device);
    check(cudaDeviceSynchronize(), "wait for the device");
    if (!is_full(device)) continue;
    const BadLabel report = channel.slot->report;
    channel.slot->full = 0;
    check(cudaMemset(channel.claimed, 0, sizeof(int)), "reset its bad-label report");
    check(cudaDeviceSynchronize(), "wait for the device");
    return report;
  }
  return std::nullopt;
}

}  // namespace xent::cuda
