// Runs a call on the device that its input is on.
#pragma once

#include "binding/call.h"

namespace xent::binding {

// Python allocates every tensor, since an out-of-memory error raised inside torch's stable ABI
// loses its type. This needs no GIL.
void run(const Settings& settings, const Call& call);

}  // namespace xent::binding
