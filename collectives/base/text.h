// Text for messages: numbers as words, and what users wrote, made safe to
// print. Thread-safe.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"

namespace muster::collectives {

// "rank 2" or "ranks 0-1, 4". It keeps their order.
std::string FormatRanks(absl::Span<const int> ranks);

// "1st", "12th".
std::string FormatOrdinal(int64_t number);

// "0.25 s", "600 s".
std::string FormatSeconds(absl::Duration duration);

// "a, b, and 3 more", where `most` is 2.
std::string JoinFirstFew(std::vector<std::string> items, size_t most,
                         absl::string_view between = ", ");

// Nothing unless the bytes are text in that encoding, as iconv names it.
std::optional<std::string> ToUtf8(absl::string_view bytes,
                                  const char* encoding);

// UTF-8 in which every kind of space is " ", and byte-order marks and other
// characters of no width are gone.
std::string WithPlainSpaces(absl::string_view text);

// The length of the UTF-8 character that starts `text`, or 0 unless there is
// one that is safe to print.
size_t PrintableLength(absl::string_view text);

// Text that a user chose, made safe to print: control characters and bytes that
// are not UTF-8 are escaped, and anything past `most` bytes is left off.
std::string Printable(absl::string_view text, size_t most);

// A whole message made safe in the same way. It keeps its lines, but all after
// the first are indented, so that none can pass for a message of its own.
std::string PrintableLines(absl::string_view message);

}  // namespace muster::collectives
