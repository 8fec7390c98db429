// The place in a program where a call is made, as in "train.py:26". A plain
// value, whose copies share their text.

#pragma once

#include <memory>
#include <string>

#include "absl/strings/string_view.h"

namespace muster::collectives {

class Site {
 public:
  // One that is not known, as for empty text.
  Site() = default;
  // It keeps the end of a long text.
  explicit Site(absl::string_view text);

  bool known() const { return text_ != nullptr; }
  // As the replica gave it.
  absl::string_view text() const {
    return known() ? *text_ : absl::string_view();
  }
  // The file without its folders, which differ from host to host, and the line.
  absl::string_view place() const;
  // Safe to print.
  std::string ToString() const;
  // " at train.py:26", or nothing.
  std::string At() const;

  bool operator==(const Site& other) const {
    return text_ == other.text_ || text() == other.text();
  }

 private:
  std::shared_ptr<const std::string> text_;
};

}  // namespace muster::collectives
