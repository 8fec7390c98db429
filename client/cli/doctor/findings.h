// What `muster doctor` finds, printed as it is found. Thread-compatible.

#pragma once

#include <set>
#include <string>

#include "absl/strings/string_view.h"

namespace muster::cli {

class Findings {
 public:
  // `topic` is one word. `mend` is a sentence that says what to do. A
  // finding that is made again is not shown or counted again.
  void Pass(absl::string_view topic, absl::string_view text);
  void Warn(absl::string_view topic, absl::string_view text,
            absl::string_view mend);
  void Fail(absl::string_view topic, absl::string_view text,
            absl::string_view mend);

  // Prints the totals, and returns the exit status.
  int Finish();

 private:
  // Returns whether the finding is new.
  bool Show(const char* verdict, absl::string_view topic,
            absl::string_view text, absl::string_view mend);

  std::set<std::string> shown_;
  int warnings_ = 0;
  int failures_ = 0;
};

}  // namespace muster::cli
