// How tests wait: on conditions, on threads, and never for ever. Thread-safe.
//
// A step that a test cannot go on without throws, as absl::StatusOr::value
// does. GoogleTest reports that, and the destructors end the test's processes.

#pragma once

#include <stdexcept>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace muster::test {

inline constexpr bool kSanitized = MUSTER_SANITIZED;

// For what ought to come at once. Only a failing test waits this long.
inline constexpr absl::Duration kPatience = absl::Seconds(kSanitized ? 60 : 20);

// The second that docs/failures.md allows for news of a failure to spread.
inline constexpr absl::Duration kNotice = absl::Seconds(kSanitized ? 3 : 1);

inline void Require(bool met, absl::string_view what) {
  if (!met) throw std::runtime_error("The test needs " + std::string(what));
}

// Whether `condition` comes to hold within kPatience.
inline bool Eventually(absl::FunctionRef<bool()> condition) {
  const absl::Time deadline = absl::Now() + kPatience;
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

class Stopwatch {
 public:
  absl::Duration elapsed() const { return absl::Now() - start_; }

 private:
  absl::Time start_ = absl::Now();
};

}  // namespace muster::test
