// What a reduction starts from. Thread-safe.

#pragma once

#include <cstdint>

#include "collectives/base/bytes.h"
#include "muster/dtype.h"

namespace muster::collectives {

// That many of the element that leaves any other as it is. A mean's is a sum's.
Bytes Identities(DType dtype, ReduceOp op, int64_t count);

}  // namespace muster::collectives
