// A replica in a process of its own, which a test can kill or freeze. It does
// what it is told; replica_main.cc lists the commands. Thread-compatible.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "muster/options.h"
#include "tests/support/process.h"

namespace muster::test {

class Replica : public Process {
 public:
  // Starts to connect. The first answer is its rank.
  explicit Replica(const ConnectOptions& options,
                   std::vector<std::string> environment = {});
  // Unless the test has seen its end, the process must now exit cleanly.
  ~Replica();

  // Commands queue up, and each has one answer.
  void Tell(absl::string_view command, int64_t number = 0,
            absl::Duration timeout = absl::ZeroDuration());
  absl::StatusOr<int64_t> Answer();

  void Kill();
};

}  // namespace muster::test
