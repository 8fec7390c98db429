// Writes the outputs of a group of commands so that all change or none does.
// An output may be a replica's input, and a second try with some inputs
// replaced would give a wrong result. Only one thread may use the group.

#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "muster/group.h"

namespace muster::cli {

// Each of `writers` calls it with a path of its own, or the same one. Each
// writes and syncs its .npy file, and none renames it until all have. An error
// reaches every writer, and says which files have changed.
absl::Status WriteNpyJointly(Group& group, const std::vector<int>& writers,
                             const std::string& path, const TensorView& tensor);

}  // namespace muster::cli
