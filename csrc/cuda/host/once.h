// Like std::call_once, for a function that may throw. With some C libraries, an exception that
// leaves std::call_once makes the next call wait for ever.
#pragma once

#include <atomic>
#include <mutex>

namespace xent::cuda {

class Once {
 public:
  // Calls `function`, unless an earlier one has returned.
  template <class Function>
  void call(const Function& function) {
    if (done_.load(std::memory_order_acquire)) return;
    const std::scoped_lock lock(mutex_);
    if (done_.load(std::memory_order_relaxed)) return;
    function();
    done_.store(true, std::memory_order_release);
  }

 private:
  std::atomic<bool> done_{false};
  std::mutex mutex_;
};

}  // namespace xent::cuda
