// The second step in reading a cluster file: from the dialects that people
// write to YAML that yaml-cpp reads as they meant it. A pure function.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace muster::cluster {

inline constexpr int kMaxNesting = 32;
inline constexpr int kMaxValues = 20000;

// JSON and printed Python dicts are YAML already, but for comments, tabs,
// tuples and surrogate escapes. This rewrites those and keeps every line where
// it was. It also refuses what yaml-cpp would misread, explain badly or be slow
// to refuse.
absl::StatusOr<std::string> ToPlainYaml(std::string text,
                                        absl::string_view origin);

}  // namespace muster::cluster
