#include "cuda/host/once.h"

#include <stdexcept>

#include "harness.h"

int main() {
  using xent::test::expect;
  xent::cuda::Once once;
  int calls = 0;
  int errors = 0;
  for (int attempt = 0; attempt < 4; ++attempt) {
    try {
      once.call([&] {
        if (++calls < 3) throw std::runtime_error("not yet");
      });
    } catch (const std::runtime_error&) {
      ++errors;
    }
  }
  expect(errors == 2, "each error reaches the caller");
  expect(calls == 3, "the function is called until it has returned, and then never");
  return xent::test::exit_code();
}
