// Scales a matrix of float32 sums and rounds it once. This needs no CUDA header.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace xent::cuda {

// result[places[row]][column] = scale of the row · sums[row][column]
struct Rounding {
  int64_t rows = 0;
  int64_t columns = 0;
  const float* sums = nullptr;
  int64_t pitch = 0;  // of the sums; the result is contiguous
  const float* scales = nullptr;
  bool scales_each_row = false;     // or else one scale serves all
  const int64_t* places = nullptr;  // null if each row keeps its place
  AnyArray result;                  // may be the sums themselves
};

// Queues it on `stream`, a cudaStream_t of the current device.
void round_sums(const Rounding& rounding, void* stream);

}  // namespace xent::cuda
