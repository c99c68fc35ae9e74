// The wording of the error for a label out of range.
#pragma once

#include <stdexcept>
#include <string>

#include "core/label.h"

namespace xent::binding {

// Python sees this as an IndexError.
inline std::out_of_range bad_label_error(const BadLabel& bad, const char* remark = "") {
  return std::out_of_range("Target " + std::to_string(bad.label) +
                           " is out of bounds: target holds it at flat position " +
                           std::to_string(bad.position) + ", input has " +
                           std::to_string(bad.classes) + " classes, and it is not ignore_index." +
                           remark);
}

}  // namespace xent::binding
