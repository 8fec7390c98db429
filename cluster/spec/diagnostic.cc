#include "cluster/spec/diagnostic.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "collectives/base/text.h"

namespace muster::cluster {
namespace {

constexpr size_t kMaxExcerpt = 80;

size_t EditDistance(absl::string_view a, absl::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j],
                               std::min({replace, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

absl::string_view Nearest(absl::string_view word,
                          absl::Span<const absl::string_view> choices) {
  const std::string lower = absl::AsciiStrToLower(word.substr(0, kMaxExcerpt));
  absl::string_view nearest;
  size_t least =
      std::min(std::max<size_t>(2, lower.size() / 3) + 1, lower.size());
  for (const absl::string_view choice : choices) {
    size_t distance = EditDistance(lower, choice);
    // Half of a long key, such as "heartbeat", is as good as a slip or two.
    if (lower.size() >= 4 && absl::StrContains(choice, lower)) {
      distance = std::min<size_t>(distance, 2);
    }
    if (distance < least) {
      least = distance;
      nearest = choice;
    }
  }
  return nearest;
}

}  // namespace

absl::Status Location::Prefix(const absl::Status& error) const {
  const std::string place = line > 0 ? absl::StrCat(":", line) : "";
  return {error.code(), absl::StrCat(origin, place, ": ", error.message())};
}

std::string Quoted(absl::string_view text) {
  std::string quoted = "\"";
  size_t at = 0;
  while (at < std::min(text.size(), kMaxExcerpt)) {
    const absl::string_view character =
        text.substr(at, collectives::PrintableLength(text.substr(at)));
    if (character.size() > 1 &&
        collectives::WithPlainSpaces(character) == character) {
      absl::StrAppend(&quoted, character);
      at += character.size();
    } else {
      quoted += text[at] == '\'' ? "'" : absl::CHexEscape(text.substr(at, 1));
      ++at;
    }
  }
  return quoted + (at < text.size() ? "...\"" : "\"");
}

std::string UnknownWord(absl::string_view noun, absl::string_view word,
                        absl::Span<const absl::string_view> choices) {
  const absl::string_view nearest = Nearest(word, choices);
  return absl::StrCat(
      "unknown ", noun, " ", Quoted(word),
      nearest.empty() ? "."
                      : absl::StrCat("; did you mean ", Quoted(nearest), "?"),
      " Valid ", noun, "s: ", absl::StrJoin(choices, ", "));
}

}  // namespace muster::cluster
