// The dumps that workers have left in a folder, sorted into failures.

#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "muster/v1/status.pb.h"

namespace muster::cli {

// What the workers of one job wrote at about one time.
struct Failure {
  absl::Time time;  // Of the newest.
  // At most one of each worker. The first has the first cause.
  std::vector<v1::Dump> dumps;
};

struct DumpFolder {
  std::vector<Failure> failures;  // Newest first.
  // For each file that looks like a dump and cannot be read, why not.
  std::vector<std::string> problems;
};

// `path` is a folder, whose own folders count too, or one dump.
absl::StatusOr<DumpFolder> ReadDumps(const std::string& path);

}  // namespace muster::cli
