// The last step of a linear layer's gradients. torch's `mul` takes three times as long when it also
// converts, which is 3% of a narrow model's step. A warp takes a row, four columns to a lane.
#include "cuda/kernels/round_sums.h"

#include "cuda/host/runtime.cuh"
#include "cuda/plan.h"

namespace xent::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kVectorSize = 4;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T values[kCount];
};

template <class T, int kCount>
__global__ void __launch_bounds__(kThreads) round_rows(const Rounding job) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  if (row >= job.rows) return;
  const float scale = job.scales[job.scales_each_row ? row : 0];
  if (scale == 1 && job.result.data == job.sums) return;
  const int64_t place = job.places != nullptr ? job.places[row] : row;
  const auto* sums = reinterpret_cast<const Vector<float, kCount>*>(job.sums + row * job.pitch);
  auto* result = reinterpret_cast<Vector<T, kCount>*>(job.result.as<T>() + place * job.columns);

  // The result may alias the sums, so the compiler would not start these loads together by itself.
  constexpr int kLoadsInFlight = 4;
  const int64_t vectors = job.columns / kCount;
  for (int64_t first = threadIdx.x % kWarpSize; first < vectors;
       first += kLoadsInFlight * kWarpSize) {
    Vector<float, kCount> loaded[kLoadsInFlight];
    XENT_UNROLL
    for (int load = 0; load < kLoadsInFlight; ++load) {
      if (first + load * kWarpSize < vectors) loaded[load] = sums[first + load * kWarpSize];
    }
    XENT_UNROLL
    for (int load = 0; load < kLoadsInFlight; ++load) {
      if (first + load * kWarpSize >= vectors) break;
      Vector<T, kCount> rounded;
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) write(rounded.values, i, scale * loaded[load].values[i]);
      result[first + load * kWarpSize] = rounded;
    }
  }
}

template <class T>
auto kernel_for(const Rounding& job) {
  const auto is_aligned = [](const void* data) {
    return reinterpret_cast<uintptr_t>(data) % kPackBytes == 0;
  };
  const bool in_vectors = job.columns % kVectorSize == 0 && job.pitch % kVectorSize == 0 &&
                          is_aligned(job.sums) && is_aligned(job.result.data);
  return in_vectors ? round_rows<T, kVectorSize> : round_rows<T, 1>;
}

}  // namespace

void round_sums(const Rounding& rounding, void* stream) {
  if (rounding.rows == 0 || rounding.columns == 0) return;
  const DType dtype = rounding.result.dtype;
  const auto kernel = dtype == DType::kBFloat16  ? kernel_for<BFloat16>(rounding)
                      : dtype == DType::kFloat16 ? kernel_for<Half>(rounding)
                                                 : kernel_for<float>(rounding);
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(rounding.rows, kWarps));
  launch_with(rounding, kernel, blocks, kThreads, stream);
}

}  // namespace xent::cuda
