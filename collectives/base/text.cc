#include "collectives/base/text.h"

#include <iconv.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace muster::collectives {
namespace {

std::optional<std::string> Iconv(absl::string_view bytes, const char* from,
                                 const char* to) {
  const iconv_t converter = iconv_open(to, from);
  std::string text(4 * bytes.size(), '\0');
  char* in = const_cast<char*>(bytes.data());
  char* out = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  const bool whole = iconv(converter, &in, &unread, &out, &room) == 0;
  iconv_close(converter);
  return whole ? std::optional(text.substr(0, text.size() - room))
               : std::nullopt;
}

}  // namespace

std::string JoinFirstFew(std::vector<std::string> items, size_t most,
                         absl::string_view between) {
  if (const size_t count = items.size(); count > most) {
    items.resize(most);
    items.push_back(absl::StrCat("and ", count - most, " more"));
  }
  return absl::StrJoin(items, between);
}

std::optional<std::string> ToUtf8(absl::string_view bytes,
                                  const char* encoding) {
  return Iconv(bytes, encoding, "UTF-8");
}

std::string WithPlainSpaces(absl::string_view text) {
  // clang-format off
  return absl::StrReplaceAll(text, {
      {"\u00a0", " "}, {"\u2000", " "}, {"\u2001", " "}, {"\u2002", " "},
      {"\u2003", " "}, {"\u2004", " "}, {"\u2005", " "}, {"\u2006", " "},
      {"\u2007", " "}, {"\u2008", " "}, {"\u2009", " "}, {"\u200a", " "},
      {"\u202f", " "}, {"\u3000", " "}, {"\u200b", ""}, {"\u200e", ""},
      {"\u200f", ""}, {"\u2060", ""}, {"\ufeff", ""}});
  // clang-format on
}

size_t PrintableLength(absl::string_view text) {
  const auto lead = static_cast<uint8_t>(text.front());
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  const absl::string_view character = text.substr(0, std::countl_one(lead));
  const std::optional<std::string> wide = Iconv(character, "UTF-8", "WCHAR_T");
  if (!wide) return 0;
  wchar_t code = 0;
  std::memcpy(&code, wide->data(), sizeof(code));
  // Line separators, and the marks that make a terminal reorder what follows.
  const bool layout = (code >= 0x2028 && code <= 0x202e) ||
                      (code >= 0x2066 && code <= 0x2069) || code == 0x200e ||
                      code == 0x200f || code == 0x61c;
  // The C1 control characters lie below that range.
  return code >= 0xa0 && code <= 0x10ffff && !layout ? character.size() : 0;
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

}  // namespace muster::collectives
