// The parts of an error about something that a person wrote. Plain values and
// pure functions.

#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace muster::cluster {

struct Location {
  // A path or a variable's name. Not owned.
  absl::string_view origin;
  // From 1, or 0 for the source as a whole.
  int line = 0;

  // `error`, with "origin:line: " before its message.
  absl::Status Prefix(const absl::Status& error) const;

  template <typename... Parts>
  absl::Status Error(const Parts&... parts) const {
    return Prefix(absl::InvalidArgumentError(absl::StrCat(parts...)));
  }
};

// `text` in quotes, escaped, and cut short if it is long.
std::string Quoted(absl::string_view text);

// `unknown key "nmae"; did you mean "name"? Valid keys: name, cluster`, for the
// `noun` "key". It suggests nothing if no choice is close.
std::string UnknownWord(absl::string_view noun, absl::string_view word,
                        absl::Span<const absl::string_view> choices);

}  // namespace muster::cluster
