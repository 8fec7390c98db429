// Errors that name ranks.

#pragma once

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "muster/error.h"  // IWYU pragma: export

namespace muster::collectives {

// An error for which RanksAtFault returns `ranks`, in rising order.
absl::Status Fault(absl::StatusCode code, absl::string_view message,
                   absl::Span<const int> ranks);

// The error with more text, and with its code and its ranks.
absl::Status Extended(const absl::Status& error, absl::string_view more);

// Whether an error with this code leaves its group usable.
inline bool IsRefusal(const absl::Status& error) {
  return absl::IsInvalidArgument(error) || absl::IsUnimplemented(error) ||
         absl::IsResourceExhausted(error);
}

// Fault, from a number that may be no error's code, and is then UNKNOWN.
absl::Status FaultFromWire(int code, absl::string_view message,
                           absl::Span<const int> ranks);

// An INVALID_ARGUMENT that names no rank yet.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

}  // namespace muster::collectives
