#include "cuda/label_alarm.h"

#include <atomic>
#include <mutex>

#include "cuda/run.h"
#include "cuda/runtime.cuh"

namespace xent::cuda {
namespace {

__device__ int claimed;

std::mutex mutex;
LabelAlarm alarms[kMaxDevices];
std::atomic<Mailbox*> mailboxes[kMaxDevices];
std::atomic<int> devices_in_use{0};

bool is_full(int device) {
  const volatile Mailbox* mailbox = mailboxes[device].load(std::memory_order_acquire);
  return mailbox != nullptr && mailbox->full != 0;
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

LabelAlarm label_alarm(int device) {
  if (mailboxes[device].load(std::memory_order_acquire) != nullptr) return alarms[device];
  const std::lock_guard lock(mutex);
  LabelAlarm& alarm = alarms[device];
  if (alarm.mailbox == nullptr) {
    const AllowedUnderCapture allowed;
    check(cudaGetSymbolAddress(reinterpret_cast<void**>(&alarm.claimed), claimed), "load its code");
    check(cudaHostAlloc(&alarm.mailbox, sizeof(Mailbox), cudaHostAllocMapped), "pin host memory");
    *alarm.mailbox = {};
    mailboxes[device].store(alarm.mailbox, std::memory_order_release);
    if (devices_in_use <= device) devices_in_use = device + 1;
  }
  return alarm;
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
    const LabelAlarm& alarm = alarms[device];
    if (alarm.mailbox == nullptr || !(synchronize || is_full(device))) continue;
    // A kernel still running would report its other bad labels as soon as the alarm is reset.
    const OnDevice on_device(device);
    check(cudaDeviceSynchronize(), "wait for the device");
    if (!is_full(device)) continue;
    const BadLabel report = alarm.mailbox->report;
    alarm.mailbox->full = 0;
    check(cudaMemset(alarm.claimed, 0, sizeof(int)), "reset its label alarm");
    check(cudaDeviceSynchronize(), "wait for the device");
    return report;
  }
  return std::nullopt;
}

}  // namespace xent::cuda
