// One sentence on a failure, which says where each rank was. A pure function.

#pragma once

#include <string>

#include "client/cli/explain/dumps.h"

namespace muster::cli {

// "rank 1 is in data.py:11 (`__getitem__`); ranks 0, 2 wait in all_reduce at
// train.py:26". Those at fault come first.
std::string Summarize(const Failure& failure);

}  // namespace muster::cli
