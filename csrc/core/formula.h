// The mathematics of a row, by profile. A walk has it absorb the row's elements into a record, and
// summarise that. It then asks for the row's loss and for each element's output.
#pragma once

#include <type_traits>

#include "core/cross_entropy.h"
#include "core/profile.h"
#include "core/softmax.h"

namespace xent {

template <Profile kProfile, class V>
using Formula =
    std::conditional_t<kProfile == Profile::kSoftmax, Softmax<V>,
                       std::conditional_t<kProfile == Profile::kSoftmaxBackward, SoftmaxBackward<V>,
                                          CrossEntropy<kProfile, V>>>;

}  // namespace xent
