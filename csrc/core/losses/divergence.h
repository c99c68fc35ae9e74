// The divergence of a student's softmax S from a teacher's T: the loss of one row, and its
// gradient.
//
// With ℓ = log(S/T) and M = β·T + (1 − β)·S, these are the terms of the loss and the gradient of z:
//
//   β = 0, KL(T‖S)    S − T − T·ℓ                          S − T
//   β = 1, KL(S‖T)    T − S + S·ℓ                          S·(ℓ − Σ S·ℓ)
//   the mixture       β·T·log(T/M) + (1 − β)·S·log(S/M)    (1 − β)·S·(u − Σ S·u), u = log(S/M)
//
// S − T sums to 0, and is there to make every term of order ℓ² and never negative. So nothing
// cancels as the student nears the teacher, and an error in the logsumexps enters only squared. A
// series gives the terms of small ℓ. They need both logsumexps, so a walk sums the loss in its last
// pass over the row, in which it also writes the gradient.
//
// The sum that the last two gradients subtract is the baseline. It cancels in two kinds of row,
// which are rare and take two more passes. A student that is sure of a wrong class has nearly all
// of the baseline there, so that class's gradient is computed from the others' part. And where T is
// far below S throughout, u saturates at −log(1 − β), and is then counted from that limit.
#pragma once

#include <cmath>

#include "core/losses/cross_entropy.h"
#include "core/losses/softmax.h"
#include "core/pair_record.h"

namespace xent {

template <Profile kProfile, class V, bool kOn16Bit = false,
          DivergenceOptionSet kOptions = DivergenceOptionSet::kNone>
class DivergenceFormula;

// A sum over a row's classes, with the student's top class apart.
template <class V>
struct SplitSum {
  V others;
  V top;

  XENT_INLINE void operator+=(const SplitSum& other) {
    others += other.others;
    top += other.top;
  }
};

// Which terms are summed. In an uneven mixture, one model has so small a share that the mixture's
// logarithm needs more digits.
enum class Form : uint8_t { kForwardKl, kReverseKl, kMixture, kUnevenMixture };

template <Form kForm>
struct OfForm {};

// The loss type of a divergence. An element's target is the teacher's logit.
template <Profile kProfile, bool kOn16Bit = false,
          DivergenceOptionSet kOptions = DivergenceOptionSet::kNone>
struct Divergence : LossTraits {
  static_assert(is_divergence(kProfile));
  static constexpr bool kMayReadTargets = true;
  static constexpr bool kComparesRows = true;
  static constexpr bool kHasRunTimeOptions = kProfile == Profile::kAnyDivergence;
  static constexpr bool kMayKeepStats =
      kHasRunTimeOptions || kOptions != DivergenceOptionSet::kNone;
  static constexpr bool kMayCap = kHasRunTimeOptions || kOptions == DivergenceOptionSet::kCaps;

  template <class V>
  using Formula = DivergenceFormula<kProfile, V, kOn16Bit, kOptions>;
};

// A walk uses this formula in this order:
//   1. `make_room_for` and `add` sum both rows into a record, and `summarise` makes a RowSummary.
//   2. If `needs_baseline`, and it wants the gradient, the row's `baseline` is the sum of
//      `baseline_terms`.
//   3. `outputs` gives the gradient, and the row's loss is the sum of what that returns.
//   4. If the row `cancels`, that gradient is not stored. `careful_outputs` gives it, from the sum
//      of `careful_baseline_terms`.
// Steps 2 and 3 take the argument that `with_form` gives, so that no loop has to branch on it.
template <Profile kProfile, class V, bool kOn16Bit, DivergenceOptionSet kOptions>
class DivergenceFormula {
  using Loss = Divergence<kProfile, kOn16Bit, kOptions>;
  static constexpr bool kIsAny = kProfile == Profile::kAnyDivergence;
  // The stats are those of a cross-entropy without a label.
  using StatsFormula = CrossEntropyFormula<kIsAny ? Profile::kFull : Profile::kStats, V>;
  using StudentLoss = std::conditional_t<Loss::kMayKeepStats, typename StatsFormula::Loss, Softmax>;
  using Scalar = typename Math<V>::Scalar;

 public:
  using RowRecord = PairRecord<StudentLoss, kIsAny || kProfile == Profile::kReverseKl, V>;

  struct RowSummary {
    V student_max;
    V teacher_max;
    V student_log2_sum;
    V teacher_log2_sum;
    V log_sum_gap;  // the student's log of its sum, less the teacher's
    V baseline;     // what the gradient subtracts, so that it sums to 0
    V scale;        // the loss's upstream gradient, times the transform's slope
    V others;       // the student's sum without its top class, or infinity if several tie for that
    Summary<V> stats;
  };

  XENT_INLINE explicit DivergenceFormula(const Problem& problem)
      : student_(problem.extras),
        teacher_(problem.divergence.teacher),
        beta_(splat<V>(problem.divergence.beta)),
        one_minus_beta_(splat<V>(1 - problem.divergence.beta)),
        problem_(problem) {}

  XENT_INLINE Rates<V> rate() const {
    if constexpr (!Loss::kMayKeepStats) return {student_.rate(), student_.rate(), true};
    return {student_.rate(), teacher_.rate(),
            problem_.extras.rate == problem_.divergence.teacher.rate};
  }

  XENT_INLINE void make_room_for(RowRecord& record, V logit, V teacher_logit) const {
    record.make_room_for(student_.value_of(logit), teacher_.value_of(teacher_logit), rate());
  }

  // For a walk that finds the largest logits of both rows before it adds any.
  XENT_INLINE void set_max(RowRecord& record, V logit, V teacher_logit) const {
    record.student.max = Math<V>::max(student_.value_of(logit), lowest<V>());
    record.teacher.max = Math<V>::max(teacher_.value_of(teacher_logit), lowest<V>());
  }

  // `class_of(i)` must return the class of element i, in rising order. Without `kMayPeak`, both
  // logits of each element must lie below their row's largest.
  template <bool kMayPeak = true, int kCount, class ClassOf>
  XENT_INLINE void add(RowRecord& record, const Element<V> (&batch)[kCount],
                       [[maybe_unused]] const ClassOf& class_of) const {
    const auto pairs = pairs_of(batch, record.student.max, record.teacher.max);
    V terms[kCount];
    V teacher_terms[kCount];
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      terms[i] = Math<V>::exp(pairs.student[i], rate().student);
      teacher_terms[i] = Math<V>::exp(pairs.teacher[i], rate().teacher);
    }
    record.student.template add_terms<kMayPeak>(terms);
    record.teacher.template add_terms<kMayPeak>(teacher_terms);
    if (is(Profile::kReverseKl)) record.cross += sum_of_terms(terms, pairs.gaps);
    if constexpr (Loss::kMayKeepStats && kMayPeak) {
      if (keeps_stats()) record.student.add_stats(batch, terms, pairs.student, class_of);
    } else if constexpr (Loss::kMayKeepStats) {
      if (keeps_stats()) record.student.add_moment(terms, pairs.student);
    }
  }

  template <int kCount, class ClassOf>
  XENT_INLINE void absorb(RowRecord& record, const Element<V> (&batch)[kCount],
                          const ClassOf& class_of) const {
    V max = splat<V>(-INFINITY);
    V teacher_max = max;
    XENT_UNROLL
    for (const Element<V>& element : batch) {
      max = Math<V>::max(element.logit, max);
      teacher_max = Math<V>::max(element.target, teacher_max);
    }
    make_room_for(record, max, teacher_max);
    add(record, batch, class_of);
  }

  XENT_INLINE RowSummary summarise(const RowRecord& record, const Upstream<V>& upstream) const {
    const V rest = record.student.rest + (record.student.peaks - 1);
    const V teacher_rest = record.teacher.rest + (record.teacher.peaks - 1);
    const V log_sum = Math<V>::log1p(rest);
    const V teacher_log_sum = Math<V>::log1p(teacher_rest);
    // The log of a ratio near 1 is more accurate than a difference of logs.
    const V excess = (rest - teacher_rest) / (1 + teacher_rest);
    const V gap = 2 * Math<V>::abs(excess) < 1 ? Math<V>::log1p(excess) : log_sum - teacher_log_sum;

    RowSummary row{};
    row.student_max = record.student.max;
    row.teacher_max = record.teacher.max;
    row.student_log2_sum = log_sum * kLog2E;
    row.teacher_log2_sum = teacher_log_sum * kLog2E;
    row.log_sum_gap = gap;
    row.others = record.student.peaks == 1 ? rest : splat<V>(INFINITY);
    if (is(Profile::kReverseKl)) row.baseline = record.cross / (1 + rest);
    // The last term passes a NaN in either row on to every gradient.
    row.scale = upstream.loss * student_.shared_slope() + 0 * gap;
    if (is(Profile::kReverseKl)) row.scale *= rate().student;
    if (is(Profile::kMixture)) row.scale *= one_minus_beta_ * static_cast<Scalar>(kLn2);
    if constexpr (Loss::kMayKeepStats) {
      const V absent = splat<V>(-INFINITY);
      row.stats = StatsFormula(problem_).summarise(record.student, {absent, V{}, V{}, absent},
                                                   {V{}, upstream.logsumexp, upstream.entropy});
    }
    return row;
  }

  XENT_INLINE V logsumexp(const RowSummary& row) const {
    return StatsFormula(problem_).logsumexp(row.stats);
  }

  XENT_INLINE V entropy(const RowSummary& row) const {
    return StatsFormula(problem_).entropy(row.stats);
  }

  XENT_INLINE bool needs_baseline() const { return is(Profile::kMixture); }

  template <class Pass>
  XENT_INLINE auto with_form(const Pass& pass) const {
    if constexpr (kProfile == Profile::kForwardKl) {
      return pass(OfForm<Form::kForwardKl>{});
    } else if constexpr (kProfile == Profile::kReverseKl) {
      return pass(OfForm<Form::kReverseKl>{});
    } else {
      if constexpr (kIsAny) {
        if (is(Profile::kForwardKl)) return pass(OfForm<Form::kForwardKl>{});
        if (is(Profile::kReverseKl)) return pass(OfForm<Form::kReverseKl>{});
      }
      const double beta = problem_.divergence.beta;
      const bool is_uneven = beta < kLeastEvenShare || beta > 1 - kLeastEvenShare;
      if (XENT_SELDOM(is_uneven)) return pass(OfForm<Form::kUnevenMixture>{});
      return pass(OfForm<Form::kMixture>{});
    }
  }

  template <Form kForm, int kCount>
  XENT_INLINE V baseline_terms(OfForm<kForm> /*form*/, const RowSummary& row,
                               const Element<V> (&batch)[kCount]) const {
    constexpr bool kUneven = kForm == Form::kUnevenMixture;
    const auto pairs = pairs_of(batch, row.student_max, row.teacher_max);
    V sum{};
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const V student = probability(pairs.student[i], rate().student, row.student_log2_sum);
      const V odds = log2_odds(row, pairs.gaps[i]);
      sum += student * (kUneven ? uneven_mixture(row, V{}, V{}, odds).log2_share
                                : log2_over_mixture(at_most(odds, kLargestLog2Odds)));
    }
    return sum;
  }

  // Computes the gradient of a batch, and returns the batch's part of the loss.
  template <Form kForm, int kCount>
  XENT_INLINE V outputs(OfForm<kForm> /*form*/, const RowSummary& row,
                        const Element<V> (&batch)[kCount], V (&values)[kCount]) const {
    const auto pairs = pairs_of(batch, row.student_max, row.teacher_max);
    const auto over_classes = [&](const auto& result_of) XENT_INLINE_LAMBDA {
      V sum = -V{};
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const Result result = result_of(
            probability(pairs.student[i], rate().student, row.student_log2_sum),
            probability(pairs.teacher[i], rate().teacher, row.teacher_log2_sum), pairs.gaps[i]);
        sum += result.term;
        values[i] = result.gradient * row.scale * pairs.slopes[i];
      }
      return sum;
    };
    V loss;
    if constexpr (kForm == Form::kUnevenMixture) {
      loss = over_classes([&](V student, V teacher, V gap) XENT_INLINE_LAMBDA {
        const Mixed mixed = uneven_mixture(row, student, teacher, log2_odds(row, gap));
        return Result{mixed.term, student * (mixed.log2_share - row.baseline)};
      });
      loss *= static_cast<Scalar>(kLn2);
    } else if constexpr (kForm == Form::kForwardKl) {
      loss = over_classes([&](V student, V teacher, V gap) XENT_INLINE_LAMBDA {
        return forward_kl(student, teacher, gap * rate().student - row.log_sum_gap);
      });
    } else if constexpr (kForm == Form::kReverseKl) {
      loss = over_classes([&](V student, V teacher, V gap) XENT_INLINE_LAMBDA {
        return reverse_kl(student, teacher, gap, row);
      });
    } else {
      loss = over_classes([&](V student, V teacher, V gap) XENT_INLINE_LAMBDA {
        return mixture(student, teacher, log2_odds(row, gap), row.baseline);
      });
      loss *= static_cast<Scalar>(kLn2);
    }
    if constexpr (kIsAny) add_gradient_of_stats(row, batch, values);
    return loss;
  }

  XENT_INLINE bool may_cancel() const { return !is(Profile::kForwardKl); }

  XENT_INLINE auto cancels(const RowSummary& row) const {
    const V unit = is(Profile::kMixture) ? beta_ : 1 / rate().student;  // of the baseline
    const V others = row.others * cancellation();
    const auto is_sure = (others < 1) & (others * unit < Math<V>::abs(row.baseline));
    return may_cancel() ? is_sure | is_saturated(row) : is_sure & 0;
  }

  template <int kCount>
  XENT_INLINE SplitSum<V> careful_baseline_terms(const RowSummary& row,
                                                 const Element<V> (&batch)[kCount]) const {
    SplitSum<V> sum{};
    for_each_careful_term(row, batch, [&](int, V, V term, auto is_top, V) XENT_INLINE_LAMBDA {
      sum += {is_top ? V{} : term, is_top ? term : V{}};
    });
    return sum;
  }

  template <int kCount>
  XENT_INLINE void careful_outputs(const RowSummary& row, const SplitSum<V>& baseline,
                                   const Element<V> (&batch)[kCount], V (&values)[kCount]) const {
    const V of_top = (baseline.top * row.others - baseline.others) / (1 + row.others);
    for_each_careful_term(row, batch,
                          [&](int i, V student, V term, auto is_top, V slope) XENT_INLINE_LAMBDA {
                            const V gradient = term - student * (baseline.others + baseline.top);
                            values[i] = (is_top ? of_top : gradient) * row.scale * slope;
                          });
    if constexpr (kIsAny) add_gradient_of_stats(row, batch, values);
  }

 private:
  static constexpr bool kSingle = sizeof(Scalar) == 4;
  static constexpr Scalar kLog2E = Exponential<Scalar>::kLog2E;
  // Below this |ℓ|, five terms of a series are more accurate than the closed form.
  static constexpr auto kSeriesLimit = static_cast<Scalar>(kSingle ? 0.3 : 0.005);
  // The same for three terms of log(S/M), which is only of first order in ℓ.
  static constexpr auto kShortSeriesLimit = static_cast<Scalar>(kSingle ? 0.05 : 5e-5);
  // Beyond these odds S adds nothing to the mixture, and the loss's closed form would cancel.
  static constexpr Scalar kDecisiveLog2Odds = kSingle ? 30 : 60;
  // This bound keeps 2^odds finite, and replaces the NaN of a class that both rows mask.
  static constexpr Scalar kLargestLog2Odds = kSingle ? 120 : 1000;

  static constexpr double kLeastEvenShare = 0.045;

  template <int kCount>
  struct Pairs {
    V student[kCount];  // these two are v − max
    V teacher[kCount];
    V gaps[kCount];  // their `difference`, which is ℓ but for a factor and the logs of the sums
    V slopes[kCount];
  };

  struct Result {
    V term;
    V gradient;
  };

  struct Mixed {
    V term;
    V log2_share;  // log₂(S/M)
  };

  XENT_INLINE bool keeps_stats() const { return problem_.extras.keeps_stats; }

  XENT_INLINE bool is(Profile kind) const {
    return (kIsAny ? kind_of_divergence(problem_) : kProfile) == kind;
  }

  template <int kCount>
  XENT_INLINE Pairs<kCount> pairs_of(const Element<V> (&batch)[kCount], V student_max,
                                     V teacher_max) const {
    V logits[kCount];
    V teacher_logits[kCount];
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      logits[i] = batch[i].logit;
      teacher_logits[i] = batch[i].target;
    }
    const auto student = student_.of(logits);
    const auto teacher = teacher_.of(teacher_logits);
    Pairs<kCount> pairs;
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const V floor = kIsAny ? batch[i].floor : -V{};
      pairs.student[i] = student.values[i] + floor - student_max;
      pairs.teacher[i] = teacher.values[i] + floor - teacher_max;
      pairs.slopes[i] = student.slopes[i];
      pairs.gaps[i] = rate().difference(pairs.student[i], pairs.teacher[i]);
      // A logit less its max may be rounded, unless both have 16 bits. Close logits subtract
      // exactly.
      if (!kOn16Bit && rate().are_equal) {
        const V offset = student_max - teacher_max;
        const V exact = rate().difference(student.values[i] - teacher.values[i], offset);
        pairs.gaps[i] = Math<V>::abs(offset) < 1 ? exact : pairs.gaps[i];
      }
    }
    return pairs;
  }

  static XENT_INLINE V probability(V shift, V rate, V log2_sum) {
    return Math<V>::exp2(Math<V>::multiply_add(shift, rate * kLog2E, -log2_sum));
  }

  // Returns (exp(x) − 1 − x)/x² for a small x. The shorter series has its last term folded in, and
  // is off by 4e-6.
  static XENT_INLINE V exp_remainder(V x) {
    return kOn16Bit ? horner<Scalar>(x, Scalar{1} / 120, 0.0417704, 1.0 / 6, 0.5)
                    : horner<Scalar>(x, Scalar{1} / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5);
  }

  static XENT_INLINE Result forward_kl(V student, V teacher, V log_ratio) {
    const auto is_small = Math<V>::abs(log_ratio) < kSeriesLimit;
    const V linear = add_term(-V{}, teacher, log_ratio);
    const V series = linear * log_ratio * exp_remainder(log_ratio);
    return {is_small ? series : (student - teacher) - linear,
            is_small ? linear + series : student - teacher};
  }

  XENT_INLINE Result reverse_kl(V student, V teacher, V gap, const RowSummary& row) const {
    const V log_odds = row.log_sum_gap - gap * rate().student;  // −ℓ
    const V weighted_gap = add_term(-V{}, student, gap);
    const V series = student * log_odds * log_odds * exp_remainder(log_odds);
    const V closed = (teacher - student * (1 + row.log_sum_gap)) + weighted_gap * rate().student;
    return {Math<V>::abs(log_odds) < kSeriesLimit ? series : closed,
            weighted_gap - student * row.baseline};
  }

  // Returns log₂(T/S). The mixture is worked out in bits, as a GPU's exponential and logarithm are.
  XENT_INLINE V log2_odds(const RowSummary& row, V gap) const {
    return row.log_sum_gap * kLog2E - gap * (rate().student * kLog2E);
  }

  // M/S = 1 − β + β·exp(−ℓ) is the moment generating function of a coin with the odds β. So both
  // series have that coin's cumulants in their coefficients. This returns the one of an order, over
  // `divisor`, for a series in bits.
  template <int kOrder>
  XENT_INLINE V coefficient(int divisor) const {
    const V variance = beta_ * one_minus_beta_;
    V cumulant = kOrder % 2 == 0 ? variance : variance * (one_minus_beta_ - beta_);
    if (kOrder == 4) cumulant *= 1 - 6 * variance;
    if (kOrder == 5) cumulant *= 1 - 12 * variance;
    if (kOrder == 6) cumulant *= 1 + variance * (120 * variance - 30);
    double factor = 1.0 / divisor;
    for (int order = 1; order < kOrder; ++order) factor *= kLn2;
    return cumulant * static_cast<Scalar>(factor);
  }

  static XENT_INLINE V at_most(V odds, Scalar bound) {
    return -Math<V>::max(-odds, splat<V>(-bound));
  }

  // Returns log₂(S/M), for odds that do not overflow.
  XENT_INLINE V log2_over_mixture(V odds) const {
    const V series = (coefficient<3>(6) * odds + coefficient<2>(2)) * odds + beta_;
    const V closed = Math<V>::quick_log2(one_minus_beta_ + beta_ * Math<V>::exp2(odds));
    return -(Math<V>::abs(odds) < kShortSeriesLimit * kLog2E ? series * odds : closed);
  }

  // Returns a term of the loss over M, for small odds.
  XENT_INLINE V mixture_series(V odds) const {
    const V high = (coefficient<6>(144) * odds + coefficient<5>(30)) * odds + coefficient<4>(8);
    return ((high * odds + coefficient<3>(3)) * odds + coefficient<2>(2)) * odds * odds;
  }

  XENT_INLINE Result mixture(V student, V teacher, V all_odds, V baseline) const {
    const V odds = Math<V>::max(at_most(all_odds, kDecisiveLog2Odds), splat<V>(-kLargestLog2Odds));
    const V series = mixture_series(odds);
    const V log2_share = log2_over_mixture(odds);
    const V from_teacher = beta_ * teacher;
    const V mixed = from_teacher + one_minus_beta_ * student;
    const V closed = mixed * log2_share + from_teacher * odds;
    // Past the decisive odds, log₂(S/M) falls by 1 for each further bit.
    const V further = Math<V>::max(at_most(all_odds, kLargestLog2Odds), odds) - odds;
    return {Math<V>::abs(odds) < kSeriesLimit * kLog2E ? mixed * series : closed,
            student * (log2_share - baseline - further)};
  }

  // With a small share w of one model, the loss is of order w. So this writes it with the log of M
  // over the other model, which is of that order too, and which two series keep precise.
  XENT_INLINE Mixed uneven_mixture(const RowSummary& row, V student, V teacher, V all_odds) const {
    constexpr auto kLn = static_cast<Scalar>(kLn2);
    const bool is_teachers = problem_.divergence.beta < 0.5;
    // Tied to the row, so that what follows from it takes no registers in the other branches.
    const V share = (is_teachers ? beta_ : one_minus_beta_) + 0 * row.log_sum_gap;
    const V odds = Math<V>::max(at_most(all_odds, kLargestLog2Odds), splat<V>(-kLargestLog2Odds));
    const V own_odds = odds * (is_teachers ? Scalar{1} : Scalar{-1});
    const V first = share * kLn;
    const V series = (first * (kLn * kLn / 6) * own_odds + first * (kLn / 2)) * own_odds + first;
    const V excess = Math<V>::abs(odds) < kShortSeriesLimit * kLog2E
                         ? series * own_odds
                         : share * Math<V>::exp2(own_odds) - share;
    const V log2_excess =
        Math<V>::abs(excess) < kShortSeriesLimit
            ? excess * horner<Scalar>(excess, -kLog2E / 4, kLog2E / 3, -kLog2E / 2, kLog2E)
            : Math<V>::quick_log2(1 + excess);
    const V log2_share = odds * (is_teachers ? Scalar{0} : Scalar{-1}) - log2_excess;
    const V own = share * (is_teachers ? teacher : student);
    const V mixed = beta_ * teacher + one_minus_beta_ * student;
    const V closed = own * own_odds - mixed * log2_excess;
    return {Math<V>::abs(odds) < kSeriesLimit * kLog2E ? mixed * mixture_series(odds) : closed,
            log2_share};
  }

  // A difference that is this many times smaller than the baseline has lost too many digits. A
  // gradient that is rounded to 16 bits can spare more of them.
  XENT_INLINE Scalar cancellation() const {
    return kOn16Bit || size_of(problem_.logits.dtype) == 2 ? 1024 : 64;
  }

  XENT_INLINE auto is_saturated(const RowSummary& row) const {
    const V limit = splat<V>(is(Profile::kMixture) ? problem_.divergence.log2_limit : NAN);
    return (limit - row.baseline) * cancellation() < limit;
  }

  // Returns log₂(S/M) less its limit, which is −log₂(1 + β·T / ((1 − β)·S)).
  XENT_INLINE V log2_from_limit(V odds) const {
    const V log2_ratio =
        at_most(odds, kLargestLog2Odds) + Math<V>::quick_log2(beta_ / one_minus_beta_);
    const V further = Math<V>::max(log2_ratio - kDecisiveLog2Odds, V{});
    return -further -
           kLog2E * Math<V>::log1p(Math<V>::exp2(at_most(log2_ratio, kDecisiveLog2Odds)));
  }

  // Calls `visit(i, S, S·u, is_top, slope)` with each element. For the reverse KL, u is the gap.
  template <int kCount, class Visit>
  XENT_INLINE void for_each_careful_term(const RowSummary& row, const Element<V> (&batch)[kCount],
                                         const Visit& visit) const {
    const auto pairs = pairs_of(batch, row.student_max, row.teacher_max);
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      V value = pairs.gaps[i];
      if (is(Profile::kMixture)) {
        const V odds = log2_odds(row, value);
        value = is_saturated(row) ? log2_from_limit(odds)
                                  : uneven_mixture(row, V{}, V{}, odds).log2_share;
      }
      const V student = probability(pairs.student[i], rate().student, row.student_log2_sum);
      const auto is_top = (pairs.student[i] == 0) & (row.others < 1);
      visit(i, student, add_term(V{}, student, value), is_top, pairs.slopes[i]);
    }
  }

  template <int kCount>
  XENT_INLINE void add_gradient_of_stats(const RowSummary& row, const Element<V> (&batch)[kCount],
                                         V (&values)[kCount]) const {
    const RowArrays& arrays = problem_.extras.rows;
    if (arrays.logsumexp_upstream == nullptr && arrays.entropy_upstream == nullptr) return;
    const StatsFormula formula(problem_);
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] += formula.output(row.stats, {batch[i].logit, V{}, V{}, batch[i].floor});
    }
  }

  using ModelTransform = Transform<Loss::kMayCap ? Profile::kFull : Profile::kScaled, V>;
  ModelTransform student_;
  ModelTransform teacher_;
  V beta_;
  V one_minus_beta_;
  const Problem& problem_;
};

}  // namespace xent
