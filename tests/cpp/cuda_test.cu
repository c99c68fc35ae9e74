// The CUDA kernels without torch. Skipped where there is no GPU.
#include <functional>

#include "cuda/host/run.h"
#include "cuda/host/runtime.cuh"
#include "harness.h"

int main() {
  using namespace xent;
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) return 77;

  for (test::Example& example : test::examples()) {
    std::vector<std::function<void()>> fetches;
    example.bind([&](auto& vector) {
      const size_t bytes = vector.size() * sizeof(vector[0]);
      void* host = vector.data();
      void* copy = nullptr;
      cuda::check(cudaMalloc(&copy, bytes), "allocate");
      cuda::check(cudaMemcpy(copy, host, bytes, cudaMemcpyHostToDevice), "upload");
      fetches.emplace_back([=] {
        cuda::check(cudaMemcpy(host, copy, bytes, cudaMemcpyDeviceToHost), "download");
        cuda::check(cudaFree(copy), "free");
      });
      return copy;
    });
    const cuda::Plan plan = cuda::run(example.problem, 0, nullptr);
    for (const auto& fetch : fetches) fetch();
    example.verify(to_string(plan));
  }
  return test::exit_code();
}
