// What a row's label means: whether the row counts, and with what weight.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/problem.h"

namespace xent {

// Enough to tell the user which label was out of range.
struct BadLabel {
  int64_t label;
  int64_t position;
  int64_t classes;
};

enum class RowStatus : uint8_t { kKept, kIgnored, kBadLabel };

template <class Acc>
struct Label {
  RowStatus status = RowStatus::kIgnored;
  int32_t index = -1;  // a valid class, or -1
  Acc weight = 0;

  XENT_INLINE bool kept() const { return status == RowStatus::kKept; }

  // Counts the index from the slice's first class. It is -1 if the label is in another slice.
  XENT_INLINE Label within_slice(const Problem& problem) const {
    const int32_t local = index - problem.extras.first_class;
    return {status, local >= 0 && local < problem.classes ? local : -1, weight};
  }

  XENT_INLINE Acc loss_given(Acc kept_loss) const {
    if (kept()) return kept_loss;
    return status == RowStatus::kIgnored ? Acc{0} : static_cast<Acc>(NAN);
  }
};

template <class Acc>
XENT_INLINE Label<Acc> interpret_label(const Problem& problem, int64_t value) {
  const bool ignored = value == problem.ignore_index;
  // As unsigned numbers, negative labels are too large.
  const bool kept =
      !ignored & (static_cast<uint64_t>(value) < static_cast<uint32_t>(problem.all_classes));
  const auto* weights = static_cast<const Acc*>(problem.weight);
  Acc weight = kept ? 1 : 0;
  if (kept & (weights != nullptr)) weight = weights[value];
  const RowStatus other = ignored ? RowStatus::kIgnored : RowStatus::kBadLabel;
  return {kept ? RowStatus::kKept : other, kept ? static_cast<int32_t>(value) : -1, weight};
}

// The Label of a row with probability targets, which counts unless it has no classes.
template <class Acc>
XENT_INLINE Label<Acc> no_label(const Problem& problem) {
  return {problem.all_classes > 0 ? RowStatus::kKept : RowStatus::kIgnored};
}

template <class Acc>
XENT_INLINE Label<Acc> read_label(const Problem& problem, const Offsets& row) {
  if (!problem.has_labels()) return no_label<Acc>(problem);
  return interpret_label<Acc>(problem, read_integer(problem.target, row.target));
}

template <class Acc>
XENT_INLINE Acc read_label_logit(const Problem& problem, const Offsets& row,
                                 const Label<Acc>& label) {
  if (label.index < 0) return -INFINITY;
  return read<Acc>(problem.logits, row.logits + label.index * problem.logits.class_stride);
}

XENT_INLINE BadLabel describe_bad_label(const Problem& problem, const Offsets& row) {
  return {read_integer(problem.target, row.target), row.position, problem.all_classes};
}

}  // namespace xent
