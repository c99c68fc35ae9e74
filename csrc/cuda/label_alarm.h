// How a kernel tells the host of a label out of range, with nobody waiting for anybody.
#pragma once

#include "core/label.h"

namespace xent::cuda {

// In host memory that the device writes to.
struct Mailbox {
  BadLabel report;
  int full;
};

struct LabelAlarm {
  int* claimed = nullptr;  // on the device; only the first thread to set it reports
  Mailbox* mailbox = nullptr;
};

// The current device's, whose index is `device`.
LabelAlarm label_alarm(int device);

#ifdef __CUDACC__
__device__ __forceinline__ void sound(const LabelAlarm& alarm, const BadLabel& report) {
  if (atomicExch(alarm.claimed, 1) != 0) return;
  alarm.mailbox->report = report;
  __threadfence_system();
  *static_cast<volatile int*>(&alarm.mailbox->full) = 1;
}
#endif

}  // namespace xent::cuda
