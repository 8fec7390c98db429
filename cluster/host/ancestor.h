// Finds the launcher that started this process, for launchers whose variables
// do not tell one job from another. It reads /proc. Thread-safe.

#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace muster::cluster {

struct Ancestor {
  // The word after `flag` on its command line, or an empty one.
  std::string ValueOf(absl::string_view flag) const;

  pid_t pid = 0;
  std::vector<std::string> command;
};

// The nearest one with a word on its command line that ends in `program`. If
// there is none in sight, the pid is 0.
Ancestor FindAncestor(absl::string_view program);

}  // namespace muster::cluster
