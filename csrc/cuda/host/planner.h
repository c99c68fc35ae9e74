// Chooses the kernel and the launch shape for a problem. Planning is a pure function that needs no
// GPU and no CUDA header, so it is tested on any machine.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/problem.h"
#include "cuda/plan.h"

namespace xent::cuda {

struct Device {
  int multiprocessors = 0;
  int shared_bytes_per_multiprocessor = 0;
  int shared_bytes_per_block = 0;
  // These three need both Hopper or later, and code that was compiled for it.
  int largest_cluster = 1;  // in blocks; it need not be a power of two
  bool overlaps_launches = false;
  int l2_bytes = 0;  // 0 where there is no bulk prefetch
};

// Choices that tests and tuning runs force on the planner. If the problem does not allow them, all
// but `as_if_large` and `device` are dropped.
struct Overrides {
  std::optional<Kernel> kernel;
  std::optional<int> threads;
  std::optional<int> lanes;
  std::optional<int> cluster;
  std::optional<int> tile_rows;
  std::optional<int> max_clusters;
  bool as_if_large = false;  // always guess, and give each step its own launch
  bool holds_pack = false;
  std::optional<Device> device;  // plan as for this GPU, as far as the real one allows
};

// Up to this many bytes of logits and targets, a second read comes from L2.
constexpr int64_t kCachedBytes = int64_t{16} << 20;

Plan make_plan(Problem problem, Device device, const Overrides& overrides = {});

std::string to_string(const Plan& plan);

}  // namespace xent::cuda
