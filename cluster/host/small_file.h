// Reads a file that configures muster, whatever its path turns out to name.

#pragma once

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace muster::cluster {

inline constexpr size_t kMaxFileBytes = size_t{1} << 20;

// `path` may also name a pipe. Errors start with it, and call it the `noun`.
absl::StatusOr<std::string> ReadSmallFile(const std::string& path,
                                          absl::string_view noun);

}  // namespace muster::cluster
