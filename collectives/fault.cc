#include "collectives/fault.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace muster {
namespace {

constexpr absl::string_view kRanksPayload = "muster.v1/ranks";

// The length of the printable UTF-8 character that starts `text`, or 0.
size_t PrintableLength(absl::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  const size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (lead < 0xc2 || lead > 0xf4 || text.size() < length) return 0;
  char32_t code = lead & (0x7fU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xc0U) != 0x80) return 0;
    code = code << 6U | (next & 0x3fU);
  }
  // The two-byte range starts after the C1 control characters.
  const char32_t least = length == 4 ? 0x10000 : length == 3 ? 0x800 : 0xa0;
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  // Line separators, and the marks that make a terminal reorder what follows.
  const bool layout = (code >= 0x2028 && code <= 0x202e) ||
                      (code >= 0x2066 && code <= 0x2069) || code == 0x200e ||
                      code == 0x200f || code == 0x61c;
  return code >= least && code <= 0x10ffff && !surrogate && !layout ? length
                                                                    : 0;
}

}  // namespace

std::vector<int> RanksAtFault(const absl::Status& status) {
  std::vector<int> ranks;
  const std::string text(
      status.GetPayload(kRanksPayload).value_or(absl::Cord()));
  for (const absl::string_view word : absl::StrSplit(text, ',')) {
    int rank = 0;
    if (absl::SimpleAtoi(word, &rank)) ranks.push_back(rank);
  }
  return ranks;
}

namespace collectives {

absl::Status Fault(absl::StatusCode code, absl::string_view message,
                   absl::Span<const int> ranks) {
  absl::Status status(code, message);
  if (!ranks.empty()) {
    status.SetPayload(kRanksPayload, absl::Cord(absl::StrJoin(ranks, ",")));
  }
  return status;
}

absl::Status FaultFromWire(int code, absl::string_view message,
                           absl::Span<const int> ranks) {
  const bool known =
      code > 0 && code <= static_cast<int>(absl::StatusCode::kUnauthenticated);
  return Fault(
      known ? static_cast<absl::StatusCode>(code) : absl::StatusCode::kUnknown,
      message, ranks);
}

std::string FormatRanks(absl::Span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0; first < ranks.size();) {
    size_t last = first;
    while (last + 1 < ranks.size() &&
           ranks[last + 1] == int64_t{ranks[last]} + 1) {
      ++last;
    }
    absl::StrAppend(&text, first == 0 ? "" : ", ", ranks[first]);
    if (last > first) absl::StrAppend(&text, "-", ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string FormatOrdinal(int64_t number) {
  const int64_t last = number % 100 / 10 == 1 ? 0 : number % 10;
  return absl::StrCat(number, last == 1   ? "st"
                              : last == 2 ? "nd"
                              : last == 3 ? "rd"
                                          : "th");
}

std::string FormatSeconds(absl::Duration duration) {
  const double seconds = absl::ToDoubleSeconds(duration);
  return seconds < 10 ? absl::StrFormat("%.2g s", seconds)
                      : absl::StrFormat("%.0f s", seconds);
}

std::string Printable(absl::string_view text, size_t most) {
  std::string safe;
  while (!text.empty() && safe.size() < most) {
    const size_t length = PrintableLength(text);
    if (length == 0) {
      absl::StrAppendFormat(&safe, "\\x%02x",
                            static_cast<unsigned char>(text.front()));
    } else {
      absl::StrAppend(&safe, text.substr(0, length));
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  if (!text.empty()) safe += "...";
  return safe;
}

std::string PrintableLines(absl::string_view message) {
  std::string safe;
  bool first = true;
  for (const absl::string_view line : absl::StrSplit(message, '\n')) {
    if (!std::exchange(first, false)) {
      safe += line.empty() || line.front() == ' ' ? "\n" : "\n  ";
    }
    safe += Printable(line, std::string::npos);
  }
  return safe;
}

}  // namespace collectives
}  // namespace muster
