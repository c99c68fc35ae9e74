// Chooses the gradient prescale of a linear layer, from a bound on each row's gradient.
// softmax_xent/_linear/prescale.py explains what the factors are for.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/problem.h"
#include "core/row_arrays.h"

namespace xent {

// Which tokens share a factor.
enum class Sharing : uint8_t {
  kAll,
  kNear,  // those whose bound is near the largest; the others get a greater power of two
  kNone,
};

// A token has a row for each of its positions. Every array is contiguous.
struct PrescaleProblem {
  int64_t tokens = 0;
  int64_t positions = 0;
  int64_t all_tokens = 0;  // in `input_sizes`, which also has those that are skipped
  Sharing sharing = Sharing::kAll;
  double ceiling = 1;  // the most that a row's prescaled bound may be
  // If not 0, the shared factor makes this multiple of the largest mass a power of two.
  double label_share = 0;

  Number upstream;
  bool scales_each_row = false;
  int64_t ignore_index = 0;
  // Any of these seven may be null.
  const float* temperatures = nullptr;
  const double* mean_factor = nullptr;
  const int64_t* labels = nullptr;
  const double* masses = nullptr;        // bounds on Σ|q|, times the sample weights
  const float* losses = nullptr;         // +inf where q may be negative
  const double* other_bounds = nullptr;  // on the gradients of z-loss and of the stats
  AnyArray input_sizes;                  // the largest magnitude in each token's hidden state

  // What it writes. `factors` and `inverses` have a value for each token, and then a shared one.
  double* upstreams = nullptr;  // each row's, prescaled
  double* factors = nullptr;
  float* inverses = nullptr;       // for the input's gradient, and then for the weight's
  float* input_factors = nullptr;  // each token's, for its hidden state in the weight's gradient
};

class Prescale {
 public:
  XENT_INLINE explicit Prescale(const PrescaleProblem& problem) : problem_(problem) {}

  // The `Group` is all the threads of the call. It has `size()`, `rank()` and `max(v)`.
  template <class Group>
  XENT_INLINE void choose(const Group& group) const {
    Bounds largest;
    double largest_input = 0;
    for (int64_t token = group.rank(); token < problem_.tokens; token += group.size()) {
      largest.cover(bounds_of(token));
    }
    for (int64_t token = group.rank(); token < problem_.all_tokens; token += group.size()) {
      largest_input = std::fmax(largest_input, finite(read<double>(problem_.input_sizes, token)));
    }
    largest = {group.max(largest.gradient), group.max(largest.mass)};
    largest_input = group.max(largest_input);

    const double unit = problem_.label_share != 0 ? largest.mass * problem_.label_share : 1;
    const double shared =
        usable(power_of_two_below(unit * problem_.ceiling / largest.gradient) / unit);
    // The input goes to the top of float16's range, to make room for the tokens' own factors.
    const double room = largest_input > 0 ? power_of_two_below(kFloat16Ceiling / largest_input) : 1;
    const double input_factor = std::fmin(std::fmax(room, 1.0), kFloat16Ceiling);
    if (group.rank() == 0) {
      problem_.factors[problem_.tokens] = shared;
      problem_.inverses[problem_.tokens] = static_cast<float>(1 / (shared * input_factor));
    }
    for (int64_t token = group.rank(); token < problem_.tokens; token += group.size()) {
      const double factor = factor_of(token, shared, largest.gradient);
      problem_.factors[token] = factor;
      problem_.inverses[token] = static_cast<float>(1 / factor);
      problem_.input_factors[token] = static_cast<float>(shared / factor * input_factor);
      for (int64_t row = first_row(token); row < first_row(token + 1); ++row) {
        problem_.upstreams[row] = upstream_of(row) * factor;
      }
    }
  }

 private:
  static constexpr double kFloat16Ceiling = 0x1p15;
  // Tokens whose bound is within this factor of the largest are near it. A token's own factor is
  // divided out of its hidden state, so this splits float16's range between a GEMM's two operands.
  static constexpr double kNearness = 0x1p10;
  // These keep the kernels' float32 products of a factor and an upstream gradient finite.
  static constexpr double kLargestFactor = 0x1p100;
  static constexpr double kLeastShareOfMass = 0x1p-60;

  struct Bounds {
    double gradient = 0;
    double mass = 0;  // Σ|q| times the upstream gradient

    XENT_INLINE void cover(const Bounds& other) {
      gradient = std::fmax(gradient, other.gradient);
      mass = std::fmax(mass, other.mass);
    }
  };

  // Takes inf and NaN as 0, since they spoil the result anyway.
  static XENT_INLINE double finite(double size) { return size < INFINITY ? size : 0; }
  static XENT_INLINE double power_of_two_below(double x) { return std::exp2(std::logb(x)); }

  static XENT_INLINE double usable(double factor) {
    return factor < INFINITY ? std::fmin(factor, kLargestFactor) : 1;
  }

  XENT_INLINE int64_t first_row(int64_t token) const { return token * problem_.positions; }

  XENT_INLINE double upstream_of(int64_t row) const {
    return problem_.upstream.at(problem_.scales_each_row ? row : 0) *
           read_row(problem_.mean_factor, 0, 1.0);
  }

  XENT_INLINE Bounds bounds_of(int64_t token) const {
    Bounds bounds;
    for (int64_t row = first_row(token); row < first_row(token + 1); ++row) {
      if (problem_.labels != nullptr && problem_.labels[row] == problem_.ignore_index) continue;
      const double mass = read_row(problem_.masses, row, 1.0);
      // Where q ≥ 0, |p·Σq − q| is at most Σq·(1 − exp(−loss / Σq)), which a label's entry reaches.
      // That is small in a confident row, whose upstream gradient may be as much greater.
      const double loss = std::fabs(read_row(problem_.losses, row, INFINITY));
      const double share = std::fmax(std::fmin(-std::expm1(-loss / mass), 1.0), kLeastShareOfMass);
      const double scaled_mass = std::fabs(upstream_of(row)) * mass;
      const double of_z = scaled_mass * share + read_row(problem_.other_bounds, row, 0.0);
      bounds.cover(
          {finite(of_z / read_row(problem_.temperatures, row, 1.0F)), finite(scaled_mass)});
    }
    return bounds;
  }

  XENT_INLINE double factor_of(int64_t token, double shared, double largest) const {
    if (problem_.sharing == Sharing::kAll) return shared;
    const double bound = bounds_of(token).gradient;
    if (problem_.sharing == Sharing::kNone) return usable(problem_.ceiling / bound);
    const double gap = bound > 0 ? power_of_two_below(largest / bound) : 1;
    return std::fmin(shared * std::fmax(gap / kNearness, 1.0), kLargestFactor);
  }

  const PrescaleProblem& problem_;
};

}  // namespace xent
