// Turns a tile of float32 logits into the 16-bit gradient of their log-probabilities, in place.
//
// Each row of the gradient starts where the row of logits did, and takes half of its bytes. So a
// row must be read in order, and each part before it is written.
#pragma once

#include <cstdint>

#include "core/summed_row.h"

namespace xent {

struct NarrowingProblem {
  Problem loss;  // a slice in a pass of kGradient; its logits are `tile`
  float* tile = nullptr;
  int32_t pitch = 0;  // the gradient has zeros from the last class to here
  DType dtype = DType::kBFloat16;
};

class NarrowedRow {
 public:
  XENT_INLINE NarrowedRow(const NarrowingProblem& problem, int64_t row)
      : loss_(problem.loss),
        row_(row),
        label_(label_of_row(loss_, row)),
        summed_(loss_, row, label_, true) {
    if (loss_.extras.rows.row_scales == nullptr) return;
    const float of_ids = read_row(loss_.extras.entries.largest, row, 0.0F);
    // The rest of a row has no label, whose loss could bound its gradient.
    Element<float> at_label = summed_.at_label;
    at_label.floor = Element<float>::floor_if(at_label.logit != -INFINITY);
    const float bound =
        summed_.formula.bound_on_outputs(summed_.whole.record, summed_.summary, at_label, 0);
    scale_ = summed_.summary.fit_to_float16(Math<float>::max(Math<float>::abs(of_ids), bound));
  }

  // Replaces the logits of the classes from `first` on with their gradient. `finish` corrects the
  // label's and the ids'.
  template <int kCount>
  XENT_INLINE void differentiate(int32_t first, float (&values)[kCount]) const {
    Element<float> batch[kCount];
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) batch[i] = Element<float>::of(values[i]);
    summed_.formula.outputs(summed_.summary, batch, values);
    const int32_t count = label_.kept() ? loss_.classes - first : 0;
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = i < count ? values[i] : 0;
  }

  // The `Group` is the threads that share the row. They must all have written their parts.
  template <class T, class Group>
  XENT_INLINE void finish(T* gradient, const Group& group) const {
    const Extras& extras = loss_.extras;
    if (group.rank() == 0) write_row_scale(extras.rows, row_, label_.kept() ? scale_ : 0);
    if (!label_.kept()) return;
    if (group.rank() == 0 && label_.index >= 0 && extras.entries.count == 0) {
      write(gradient, label_.index, summed_.label_output());
    }
    for_each_id_entry<float>(extras, row_, 0, loss_.classes, group.rank(), group.size(),
                             [&](int32_t index, float value)
                                 XENT_INLINE_LAMBDA { write(gradient, index, value / scale_); });
  }

 private:
  const Problem& loss_;
  int64_t row_;
  Label<float> label_;
  SummedRow summed_;
  float scale_ = 1;
};

}  // namespace xent
