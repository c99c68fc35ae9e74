// The CPU kernels under each instruction set, and the conversions that they rest on.
#include <cmath>

#include "cpu/run.h"
#include "harness.h"

namespace xent::test {
namespace {

void in_turn(int64_t count, void (*work)(int64_t, int64_t, void*), void* context) {
  work(0, count, context);
}

void test_examples(cpu::InstructionSet set) {
  for (Example& example : examples()) {
    example.bind([](auto& vector) -> void* { return vector.data(); });
    expect(!cpu::run(example.problem, in_turn, set), "valid labels are accepted");
    example.verify(cpu::name_of(set));

    example.labels[2] = example.problem.classes;
    const auto bad = cpu::run(example.problem, in_turn, set);
    expect(bad && bad->position == 2 && bad->label == bad->classes, "a bad label is reported");
  }
}

// Every finite value survives, and what lies between two goes to the nearer, or to the even one.
template <class T>
void test_rounding(uint16_t infinity, const char* name) {
  int wrong = 0;
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = widen(T{bits});
    const float high = widen(T{static_cast<uint16_t>(bits + 1)});
    const float middle = low + (high - low) / 2;
    const bool right = narrow<T>(low).bits == bits && narrow<T>(-low).bits == (bits | 0x8000) &&
                       narrow<T>(std::nextafter(middle, low)).bits == bits &&
                       narrow<T>(std::nextafter(middle, high)).bits == bits + 1 &&
                       narrow<T>(middle).bits == bits + bits % 2;
    wrong += right ? 0 : 1;
  }
  expect(wrong == 0 && widen(narrow<T>(1.0F)) == 1, name);
  expect(narrow<T>(3.4e38F).bits == infinity && std::isinf(widen(T{infinity})), "overflow");
  expect(std::isnan(widen(narrow<T>(NAN))), "NaN");
}

}  // namespace
}  // namespace xent::test

int main() {
  using namespace xent;
  for (const auto set : cpu::instruction_sets()) test::test_examples(set);
  test::test_rounding<Half>(0x7c00, "float16 rounds to nearest even");
  test::test_rounding<BFloat16>(0x7f80, "bfloat16 rounds to nearest even");
  return test::exit_code();
}
