// The first step in reading a cluster file: from bytes, as some editor or shell
// saved them, to plain text. A pure function.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace muster::cluster {

// Takes UTF-8, UTF-16 in either byte order, or else Latin-1. Returns valid
// UTF-8 in which lines end in "\n", every kind of space is " ", and byte-order
// marks and zero-width spaces are gone. Control characters are an error.
absl::StatusOr<std::string> DecodeText(absl::string_view bytes,
                                       absl::string_view origin);

}  // namespace muster::cluster
