// Errors that name ranks.

#ifndef MUSTER_COLLECTIVES_FAULT_H_
#define MUSTER_COLLECTIVES_FAULT_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "muster/error.h"  // IWYU pragma: export

namespace muster::collectives {

// An error for which RanksAtFault returns `ranks`.
absl::Status Fault(absl::StatusCode code, absl::string_view message,
                   absl::Span<const int> ranks);

// The same from a number that may be no error's code, and is then UNKNOWN.
absl::Status FaultFromWire(int code, absl::string_view message,
                           absl::Span<const int> ranks);

// An INVALID_ARGUMENT that names no rank yet.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// "rank 2" or "ranks 0-1, 4", for ranks in rising order.
std::string FormatRanks(absl::Span<const int> ranks);

// "1st", "12th".
std::string FormatOrdinal(int64_t number);

// "0.25 s", "600 s".
std::string FormatSeconds(absl::Duration duration);

// Text that a user chose, made safe to print: control characters and bytes that
// are not UTF-8 are escaped, and anything past `most` bytes is left off.
std::string Printable(absl::string_view text, size_t most);

// A whole message made safe in the same way. It keeps its lines, but all after
// the first are indented, so that none can pass for a message of its own.
std::string PrintableLines(absl::string_view message);

}  // namespace muster::collectives

#endif  // MUSTER_COLLECTIVES_FAULT_H_
