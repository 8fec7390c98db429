// Slurm's compressed lists. Pure functions, whose errors name no origin.
// Neither expands a list of more than kMaxWorkers items.

#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace muster::cluster {

// "n[08-10],r[1-2]m[1,3]" is n08 n09 n10 r1m1 r1m3 r2m1 r2m3.
absl::StatusOr<std::vector<std::string>> ExpandHostList(absl::string_view list);

// "4(x2),1" is 4 4 1.
absl::StatusOr<std::vector<int>> ExpandTaskCounts(absl::string_view list);

}  // namespace muster::cluster
