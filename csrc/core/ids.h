// Log-probabilities of several ids in each row.
//
// The row is walked as for one label, which is the first id that counts, and whose upstream
// gradient is the sum of all of theirs. That gives the row's record, and the gradient of every
// class but the ids. The steps here do the rest, one id at a time.
#pragma once

#include <cstdint>

#include "core/summed_row.h"

namespace xent {

enum class IdStep : uint8_t {
  kChooseLabels,  // writes each row's label: an id out of range if it has one
  kGather,        // copies the logits of the ids that lie in this slice
  kLogProbs,      // gathers too, and needs the records of whole rows
  kEntries,       // fills the loss's IdEntries, from the records of whole rows
};

struct IdsProblem {
  Problem loss;  // a slice with labels
  IdStep step = IdStep::kChooseLabels;

  // These three are contiguous, with `count` values for each row, in the order of the rows' losses.
  int64_t count = 0;
  const int64_t* ids = nullptr;
  void* id_logits = nullptr;  // this and the next are of the accumulator type
  // The log-probabilities. For kEntries their upstream gradients, with 0 for an ignored id.
  void* id_values = nullptr;
  bool ids_are_sorted = false;  // within each row, which saves a search for repeats
};

// The `Group` is the threads that share a row. It has `size()`, `rank()` and `max(v)`.
template <class Group>
XENT_INLINE void choose_label(const IdsProblem& problem, int64_t row, const Group& group) {
  const Offsets offsets = problem.loss.layout.locate(row);
  const int64_t* ids = problem.ids + offsets.position * problem.count;
  // An id's rank falls with its place, and is raised above all others if it is out of range.
  int64_t best = 0;
  for (int64_t place = group.rank(); place < problem.count; place += group.size()) {
    const RowStatus status = interpret_label<float>(problem.loss, ids[place]).status;
    if (status == RowStatus::kIgnored) continue;
    const int64_t rank = (status == RowStatus::kKept ? 1 : 2) * problem.count - place;
    best = rank > best ? rank : best;
  }
  best = static_cast<int64_t>(group.max(static_cast<double>(best)));
  if (group.rank() != 0) return;
  problem.loss.target.as<int64_t>()[offsets.target] =
      best == 0 ? problem.loss.ignore_index : ids[(2 * problem.count - best) % problem.count];
}

// One id of one row.
template <class Acc>
class Id {
 public:
  XENT_INLINE Id(const IdsProblem& problem, int64_t row, int64_t place)
      : problem_(problem),
        loss_(problem.loss),
        row_(loss_.layout.locate(row)),
        first_(row_.position * problem.count),
        at_(first_ + place),
        id_(interpret_label<Acc>(loss_, problem.ids[at_]).within_slice(loss_)) {}

  XENT_INLINE void run() const {
    if (problem_.step == IdStep::kEntries) return write_entry();
    if (id_.index >= 0) logits()[at_] = read_label_logit(loss_, row_, id_);
    if (problem_.step == IdStep::kGather) return;
    const Label<Acc> label = read_label<Acc>(loss_, row_);
    values()[at_] = id_.loss_given(label.loss_given(id_.kept() && label.kept() ? log_prob() : 0));
  }

 private:
  using RowFormula = CrossEntropyFormula<Profile::kFull, Acc>;
  using WholeRow = SliceRecord<typename RowFormula::RowRecord, Acc>;

  XENT_INLINE Acc* logits() const { return static_cast<Acc*>(problem_.id_logits); }
  XENT_INLINE Acc* values() const { return static_cast<Acc*>(problem_.id_values); }
  XENT_INLINE const RowArrays& arrays() const { return loss_.extras.rows; }
  static XENT_INLINE Element<Acc> element_of(Acc logit) { return Element<Acc>::of(logit); }

  XENT_INLINE RowFormula formula() const {
    return RowFormula(loss_).tempered(read_temperature<Acc>(arrays(), row_.position));
  }

  XENT_INLINE WholeRow whole_row() const {
    WholeRow whole{RowFormula::RowRecord::empty(), 0};
    whole.load(loss_, row_.position);
    return whole;
  }

  // Returns the row's summary, as seen from this id. Like the label, it may have the row's max.
  XENT_INLINE Summary<Acc> summarise(const RowFormula& formula, WholeRow whole,
                                     const Upstream<Acc>& upstream) const {
    take_max_from_label(formula, whole);
    Summary<Acc> row = formula.summarise(whole.record, element_of(whole.label_logit), upstream);
    const Acc own = formula.value_of(logits()[at_]);
    if (own > row.max || (is_confident(row) && is_near_max(formula, own, row.max))) row.max = own;
    return row;
  }

  static XENT_INLINE bool is_confident(const Summary<Acc>& row) { return 2 * row.rest < 1; }

  XENT_INLINE Acc log_prob() const {
    const RowFormula formula = this->formula();
    const WholeRow whole = whole_row();
    return -formula.loss(whole.record, summarise(formula, whole, {}), element_of(logits()[at_]));
  }

  XENT_INLINE void write_entry() const {
    Acc own = 0;
    const bool writes = id_.kept() && read_label<Acc>(loss_, row_).kept() && sum_repeats(own);
    loss_.extras.entries.classes[at_] = writes ? static_cast<int32_t>(problem_.ids[at_]) : -1;
    static_cast<Acc*>(loss_.extras.entries.values)[at_] = writes ? entry(own) : 0;
  }

  // Adds up the upstream gradients of this id and its repeats. Returns false if it is not the
  // first.
  XENT_INLINE bool sum_repeats(Acc& sum) const {
    const int64_t* ids = problem_.ids + first_;
    const Acc* upstreams = values() + first_;
    const int64_t id = problem_.ids[at_];
    const int64_t place = at_ - first_;
    if (problem_.ids_are_sorted) {
      if (place > 0 && ids[place - 1] == id) return false;
      for (int64_t i = place; i < problem_.count && ids[i] == id; ++i) sum += upstreams[i];
      return true;
    }
    // Repeats are rare, so a loop without branches looks for any first.
    int matches = 0;
    for (int i = 0; i < static_cast<int>(problem_.count); ++i) matches += ids[i] == id ? 1 : 0;
    if (matches == 1) sum = upstreams[place];
    for (int64_t i = 0; matches > 1 && i < problem_.count; ++i) {
      if (ids[i] == id && i < place) return false;
      sum += ids[i] == id ? upstreams[i] : 0;
    }
    return true;
  }

  // Returns the gradient of the id's logit, where `own` is the sum over its repeats.
  XENT_INLINE Acc entry(Acc own) const {
    const RowFormula formula = this->formula();
    const WholeRow whole = whole_row();
    const Element<Acc> element = element_of(logits()[at_]);
    Summary<Acc> row = summarise(formula, whole, read_upstream(arrays(), row_.position, -own));
    Acc of_others = static_cast<Acc>(loss_.upstream.at(row_.upstream)) - own;
    if (is_confident(row) && row.max == formula.value_of(element.logit)) {
      of_others = 0;  // the difference would lose them, and here they are most of the entry
      for (int64_t at = first_; at < first_ + problem_.count; ++at) {
        of_others += problem_.ids[at] != problem_.ids[at_] ? values()[at] : 0;
      }
    }
    // The other ids reach this logit only through the logsumexp.
    row.logsumexp_factor -= of_others * formula.shared_slope() / (1 + row.rest);
    return formula.label_output(row, element);
  }

  const IdsProblem& problem_;
  const Problem& loss_;
  Offsets row_;
  int64_t first_;  // the row's first place among all ids
  int64_t at_;
  Label<Acc> id_;
};

}  // namespace xent
