// One thread's view of a student's row and its teacher's. It takes the place of a Row for a loss
// type that compares rows, and makes all the passes over them itself (see losses/divergence.h).
#pragma once

#include "cuda/device/row.cuh"

namespace xent::cuda {

template <class V>
class RowPair {
 public:
  using Acc = typename V::Acc;
  using RowFormula = Formula<typename V::Loss, Acc>;

  // A row that is not `present` lies past the last. Its threads only take part in barriers and
  // shuffles.
  __device__ __forceinline__ RowPair(const Job& job, const RowFormula& formula,
                                     const Output<Acc>& output, int64_t index, bool present,
                                     int64_t /*label*/)
      : problem_(job.problem),
        formula_(formula),
        output_(output),
        index_(index),
        present_(present),
        kept_(present && is_unmasked(problem_, offsets().position)) {}

  __device__ __forceinline__ bool kept() const { return kept_; }
  __device__ __forceinline__ bool sums() const { return kept_; }

  // Starts the load of the upstream gradient. Call it while the row's own are in flight.
  template <class Index>
  __device__ __forceinline__ void prepare(const typename V::Logit* /*logits*/, Index /*stride*/) {
    const bool has_own = scales_each_row(problem_) && kept_;
    scale_ = has_own ? scale_of_row<Acc>(problem_, offsets()) : output_.scale;
  }

  // A walk's `absorb` calls these three, as it calls a Row's.
  __device__ __forceinline__ void make_room_for(Acc logit, Acc teacher_logit) {
    formula_.make_room_for(record_, logit, teacher_logit);
  }

  template <int kCount>
  __device__ __forceinline__ void add(const Element<Acc> (&batch)[kCount], int first) {
    formula_.add(record_, batch, [first](int i) { return first + i; });
  }

  template <bool = false, int kCount>
  __device__ __forceinline__ void absorb(const Element<Acc> (&batch)[kCount], int first, int step) {
    formula_.absorb(record_, batch, [first, step](int i) { return first + i * step; });
  }

  // `output` is whatever the walk's `store` and `write_zeros` take beside their values.
  template <bool kStaged, class Walk, Span kSpan, class... Out>
  __device__ __forceinline__ void run(const Walk& walk, Team<kSpan>& team, Totals& totals,
                                      Out... output) {
    Acc loss = 0;
    // A block's threads agree on whether their row counts, so together they can skip the merges.
    if (kSpan != Span::kBlock || kept_) {
      if constexpr (kStaged) {
        sum_under_max(walk, team);
      } else {
        walk.absorb(*this);
        team.merge(record_, formula_.rate());
      }
      auto summary = formula_.summarise(record_, upstream());
      if (team.leads()) write_row_stats(summary);
      if (formula_.needs_baseline() && output_.wanted) {
        const Acc own = formula_.with_form([&](auto form) {
          return sum(walk, [&](const auto& batch, int /*first*/) {
            return formula_.baseline_terms(form, summary, batch);
          });
        });
        summary.baseline = sum_across(team, own);
      }
      const bool cancels = kept_ && output_.wanted && formula_.cancels(summary);
      const bool stores = output_.wanted && !cancels;
      loss = formula_.with_form([&](auto form) {
        return sum(walk, [&](const auto& batch, int first) {
          Acc values[std::extent_v<std::remove_reference_t<decltype(batch)>>];
          const Acc terms = formula_.outputs(form, summary, batch, values);
          if (stores) walk.store(first, values, output...);
          return terms;
        });
      });
      if (problem_.computes_loss()) loss = sum_across(team, loss);
      if (formula_.may_cancel() && XENT_SELDOM(team.any(cancels))) {
        store_carefully(walk, team, summary, cancels, output...);
      }
    } else if (team.leads()) {
      write_row_stats({});
    }
    if (present_ && !kept_ && output_.wanted) walk.write_zeros(output...);

    if (!team.leads() || !present_ || !problem_.computes_loss()) return;
    if (problem_.reduction == Reduction::kNone) {
      write(problem_.loss, offsets().position, loss);
    } else {
      totals.loss += loss;
    }
  }

 private:
  using RowRecord = typename RowFormula::RowRecord;

  // These two take as much room as a whole record. A team's two buffers would overlap otherwise.
  struct Largest {
    RowRecord room = RowRecord::empty();

    static __device__ __forceinline__ Largest empty() { return of(-INFINITY, -INFINITY); }

    static __device__ __forceinline__ Largest of(Acc logit, Acc teacher_logit) {
      Largest largest;
      largest.room.student.max = logit;
      largest.room.teacher.max = teacher_logit;
      return largest;
    }

    __device__ __forceinline__ Acc logit() const { return room.student.max; }
    __device__ __forceinline__ Acc teacher_logit() const { return room.teacher.max; }

    __device__ __forceinline__ void merge(const Largest& other) {
      *this = of(Math<Acc>::max(other.logit(), logit()),
                 Math<Acc>::max(other.teacher_logit(), teacher_logit()));
    }

    template <class Visit>
    __device__ __forceinline__ void with_fields(const Visit& visit) {
      visit(room.student.max, room.teacher.max);
    }

    template <class Group>
    __device__ __forceinline__ void merge_across(const Group& group) {
      *this = of(group.max(logit()), group.max(teacher_logit()));
    }
  };

  struct OneSum {
    RowRecord room;

    static __device__ __forceinline__ OneSum empty() { return {}; }
    __device__ __forceinline__ void merge(const OneSum& other) { room.cross += other.room.cross; }

    template <class Visit>
    __device__ __forceinline__ void with_fields(const Visit& visit) {
      visit(room.cross);
    }

    template <class Group>
    __device__ __forceinline__ void merge_across(const Group& group) {
      group.sum(room.cross);
    }
  };

  __device__ __forceinline__ Offsets offsets() const { return problem_.layout.locate(index_); }

  // Rows in shared memory are cheap to read again, so this finds their largest logits first. Then
  // no sum is rebased, and only the warps that hold such a logit count peaks.
  template <class Walk, Span kSpan>
  __device__ __forceinline__ void sum_under_max(const Walk& walk, Team<kSpan>& team) {
    const Element<Acc> own = kept_ ? walk.largest() : Element<Acc>{};
    auto largest = Largest::of(own.logit, own.target);
    team.merge(largest);
    formula_.set_max(record_, largest.logit(), largest.teacher_logit());

    const auto add_all = [&](auto may_peak) {
      walk.for_each_batch([&](const auto& batch, int index) {
        const int first = walk.first_class + index;
        formula_.template add<decltype(may_peak)::value>(record_, batch,
                                                         [first](int i) { return first + i; });
      });
    };
    // Within a warp, a row's bits must not depend on the other teams' rows.
    bool may_peak = own.logit == largest.logit() || own.target == largest.teacher_logit();
    if (kSpan == Span::kBlock || team.lanes() >= kWarpSize) may_peak = __any_sync(~0U, may_peak);
    if (kept_) may_peak ? add_all(std::true_type{}) : add_all(std::false_type{});

    SumsOnly<RowRecord> sums{record_};
    team.merge(sums);
    record_ = sums.record;
    formula_.set_max(record_, largest.logit(), largest.teacher_logit());
  }

  template <class Walk, Span kSpan, class... Out>
  __device__ __forceinline__ void store_carefully(const Walk& walk, Team<kSpan>& team,
                                                  const typename RowFormula::RowSummary& summary,
                                                  bool cancels, Out... output) const {
    const auto for_each = [&](const auto& visit) {
      if (!cancels) return;
      // With run-time options, whole batches here would make the usual passes spill registers.
      if constexpr (V::Loss::kHasRunTimeOptions) {
        walk.for_each_element(visit);
      } else {
        walk.for_each_batch(visit);
      }
    };
    SplitSum<Acc> baseline{};
    for_each([&](const auto& batch, int /*first*/) {
      baseline += formula_.careful_baseline_terms(summary, batch);
    });
    baseline = {sum_across(team, baseline.others), sum_across(team, baseline.top)};
    for_each([&](const auto& batch, int first) {
      Acc values[std::extent_v<std::remove_reference_t<decltype(batch)>>];
      formula_.careful_outputs(summary, baseline, batch, values);
      walk.store(first, values, output...);
    });
  }

  template <class Walk, class Terms>
  __device__ __forceinline__ Acc sum(const Walk& walk, const Terms& terms_of) const {
    Acc sum = 0;
    if (kept_) walk.for_each_batch([&](const auto& batch, int at) { sum += terms_of(batch, at); });
    return sum;
  }

  template <Span kSpan>
  static __device__ __forceinline__ Acc sum_across(Team<kSpan>& team, Acc own) {
    OneSum sum = OneSum::empty();
    sum.room.cross = own;
    team.merge(sum);
    return sum.room.cross;
  }

  __device__ __forceinline__ Upstream<Acc> upstream() const {
    if (!V::Loss::kMayKeepStats || !kept_) return {scale_, 0, 0};
    return read_upstream(problem_.extras.rows, offsets().position, scale_);
  }

  __device__ __forceinline__ void write_row_stats(
      const typename RowFormula::RowSummary& summary) const {
    if constexpr (V::Loss::kMayKeepStats) {
      if (problem_.extras.rows.argmax == nullptr || !present_) return;
      const RowStats<Acc> stats{formula_.logsumexp(summary), formula_.entropy(summary),
                                record_.student.argmax.index()};
      write_stats(problem_.extras.rows, offsets().position, kept_ ? stats : RowStats<Acc>{});
    }
  }

  const Problem& problem_;
  const RowFormula& formula_;
  const Output<Acc>& output_;
  const int64_t index_;
  const bool present_;
  const bool kept_;
  Acc scale_ = 0;
  RowRecord record_ = RowRecord::empty();
};

template <class V>
using RowOf = std::conditional_t<V::Loss::kComparesRows, RowPair<V>, Row<V>>;

}  // namespace xent::cuda
