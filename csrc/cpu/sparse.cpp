#include "cpu/sparse.h"

#include <numeric>
#include <type_traits>
#include <vector>

namespace xent::cpu {
namespace {

// A dot product keeps this many sums, so that it vectorises.
constexpr int32_t kPartialSums = 16;

// One row of an operand, rounded to T and padded with zeros.
template <class T>
class Row {
 public:
  using Acc = Accumulator<T>;

  explicit Row(int32_t length) : length_(length), values_(round_up(length, kPartialSums)) {}

  void load(const Matrix& matrix, int64_t row) {
    with_floats(matrix, [&](const auto* first) {
      first += matrix.offset(row, 0);
      const auto copy = [&](int64_t stride) XENT_INLINE_LAMBDA {
        for (int32_t i = 0; i < length_; ++i) {
          const Acc value = read<Acc>(first, i * stride);
          values_[i] = std::is_same_v<decltype(first), const T*> ? value : widen(narrow<T>(value));
        }
      };
      matrix.column_stride == 1 ? copy(1) : copy(matrix.column_stride);
    });
  }

  Acc dot(const Row& other) const {
    Acc sums[kPartialSums] = {};
    for (int32_t first = 0; first < length_; first += kPartialSums) {
      for (int32_t i = 0; i < kPartialSums; ++i) {
        sums[i] += values_[first + i] * other.values_[first + i];
      }
    }
    return std::accumulate(sums, sums + kPartialSums, Acc{0});
  }

  void add(Acc factor, const Row& other) {
    for (int32_t i = 0; i < length_; ++i) values_[i] += factor * other.values_[i];
  }

  // Leaves zeros here.
  void move_into(const Matrix& sums, int64_t row) {
    with_floats(sums, [&](auto* first) {
      for (int32_t i = 0; i < length_; ++i) {
        const int64_t at = sums.offset(row, i);
        write(first, at, read<Acc>(first, at) + values_[i]);
        values_[i] = 0;
      }
    });
  }

 private:
  int32_t length_;
  std::vector<Acc> values_;
};

template <class T>
void multiply(const SparseLogits& problem, int64_t first, int64_t end) {
  const SparseRows& entries = problem.entries;
  Row<T> input(problem.hidden);
  Row<T> weight(problem.hidden);
  for (int64_t row = first; row < end; ++row) {
    input.load(problem.input, row);
    for (int64_t slot = row * entries.slots; slot < (row + 1) * entries.slots; ++slot) {
      const int64_t id = entries.ids[slot];
      if (id >= entries.classes) continue;
      weight.load(problem.linear_weight, id);
      const auto bias = problem.bias.data != nullptr ? read_rounded<T>(problem.bias, id, 0) : 0;
      entries.values.as<Accumulator<T>>()[slot] = input.dot(weight) + bias;
    }
  }
}

template <class T>
void multiply(const SparseInputGradient& problem, int64_t first, int64_t end) {
  const SparseRows& entries = problem.entries;
  Row<T> sum(problem.hidden);
  Row<T> weight(problem.hidden);
  for (int64_t row = first; row < end; ++row) {
    for (int64_t slot = row * entries.slots; slot < (row + 1) * entries.slots; ++slot) {
      if (entries.ids[slot] >= entries.classes) continue;
      weight.load(problem.linear_weight, entries.ids[slot]);
      sum.add(entries.values.as<Accumulator<T>>()[slot], weight);
    }
    sum.move_into(problem.sums, row);
  }
}

// Takes the classes whose first entry lies in the range.
template <class T>
void multiply(const SparseWeightGradient& problem, int64_t first, int64_t end) {
  const SparseRows& entries = problem.entries;
  Row<T> sum(problem.hidden);
  Row<T> input(problem.hidden);
  for (; first < end && entries.ids[first] < entries.classes; ++first) {
    const int32_t id = entries.ids[first];
    if (first > 0 && entries.ids[first - 1] == id) continue;
    for (int64_t at = first; at < entries.size() && entries.ids[at] == id; ++at) {
      const auto row = static_cast<int32_t>(problem.order[at] / entries.slots);
      input.load(problem.input, row);
      sum.add(problem.factor<Accumulator<T>>(problem.order[at], row), input);
    }
    sum.move_into(problem.sums, id);
  }
}

template <class Product>
void run(const Product& problem, int64_t count, ParallelFor parallel_for) {
  in_parallel(count, parallel_for, [&](int64_t first, int64_t end) {
    with_floats({nullptr, problem.dtype}, [&](auto* operand) {
      multiply<std::remove_pointer_t<decltype(operand)>>(problem, first, end);
    });
  });
}

}  // namespace

void multiply_sparse(const SparseLogits& problem, ParallelFor parallel_for) {
  run(problem, problem.entries.rows, parallel_for);
}

void multiply_sparse(const SparseInputGradient& problem, ParallelFor parallel_for) {
  run(problem, problem.entries.rows, parallel_for);
}

void multiply_sparse(const SparseWeightGradient& problem, ParallelFor parallel_for) {
  run(problem, problem.entries.size(), parallel_for);
}

}  // namespace xent::cpu
