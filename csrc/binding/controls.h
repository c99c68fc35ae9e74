// The choices that tests and tuning runs may force. They hold for the whole process and not for one
// thread, since autograd runs backward on threads of its own.
#pragma once

#include <mutex>
#include <optional>

#include "cpu/run.h"
#include "cuda/gemm/plan.h"
#include "cuda/host/planner.h"

namespace xent::binding {

template <class T>
class Shared {
 public:
  T get() const {
    const std::lock_guard lock(mutex_);
    return value_;
  }

  void set(const T& value) {
    const std::lock_guard lock(mutex_);
    value_ = value;
  }

 private:
  mutable std::mutex mutex_;
  T value_{};
};

inline Shared<std::optional<cpu::InstructionSet>> forced_instruction_set;
inline Shared<cuda::Overrides> plan_overrides;
inline Shared<cuda::Plan> last_plan;
inline Shared<cuda::GemmPlan> last_gemm_plan;

}  // namespace xent::binding
