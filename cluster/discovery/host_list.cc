#include "cluster/discovery/host_list.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cluster/spec/diagnostic.h"
#include "cluster/spec/spec.h"
#include "collectives/base/errors.h"
#include "collectives/base/status_macros.h"

namespace muster::cluster {
namespace {

using collectives::Invalid;
using Names = std::vector<std::string>;

constexpr size_t kMaxNameLength = 253;
constexpr size_t kMaxDigits = 18;
constexpr char kSeparators[] = ", \t\r\n";

absl::Status TooManyHosts() {
  return Invalid("names more than ", kMaxWorkers,
                 " hosts, the limit for a cluster");
}

std::optional<int64_t> ParseDigits(absl::string_view text) {
  int64_t number = 0;
  if (text.size() > kMaxDigits ||
      !std::all_of(text.begin(), text.end(), absl::ascii_isdigit) ||
      !absl::SimpleAtoi(text, &number)) {
    return std::nullopt;
  }
  return number;
}

// What stands between brackets. Numbers are as wide as their range's first.
absl::StatusOr<Names> ExpandRanges(absl::string_view ranges) {
  Names numbers;
  for (const absl::string_view range : absl::StrSplit(ranges, ',')) {
    const size_t dash = range.find('-');
    const absl::string_view start = range.substr(0, dash);
    const std::optional<int64_t> first = ParseDigits(start);
    const std::optional<int64_t> last =
        dash == range.npos ? first : ParseDigits(range.substr(dash + 1));
    if (!first || !last) {
      return Invalid("has ", Quoted(range),
                     " in brackets, where a number or a range such as 1-4 "
                     "belongs");
    }
    if (*last < *first) {
      return Invalid("has the range ", Quoted(range), ", which runs backwards");
    }
    if (*last - *first + std::ssize(numbers) >= kMaxWorkers) {
      return TooManyHosts();
    }
    for (int64_t number = *first; number <= *last; ++number) {
      const std::string digits = absl::StrCat(number);
      numbers.push_back(
          std::string(start.size() - std::min(start.size(), digits.size()),
                      '0') +
          digits);
    }
  }
  return numbers;
}

// Takes the next run of plain text, or the next brackets, off `rest`.
absl::StatusOr<Names> TakePart(absl::string_view& rest) {
  const bool bracketed = absl::ConsumePrefix(&rest, "[");
  const size_t end = std::min(
      rest.find_first_of(bracketed ? "[]" : absl::StrCat("[]", kSeparators)),
      rest.size());
  const absl::string_view part = rest.substr(0, end);
  rest.remove_prefix(end);
  if (absl::ConsumePrefix(&rest, "]") != bracketed) {
    return Invalid("has a bracket without its partner");
  }
  if (bracketed) return ExpandRanges(part);
  return Names{std::string(part)};
}

// Takes one item of the list off `rest`. The order is Slurm's, since that of
// SLURM_NODEID: the last brackets vary fastest, and then the first, the second
// and so on.
absl::StatusOr<Names> TakeItem(absl::string_view& rest) {
  Names names = {""};
  while (!rest.empty() && rest.substr(0, 1).find_first_of(kSeparators) != 0) {
    MUSTER_ASSIGN_OR_RETURN(const Names endings, TakePart(rest));
    if (names.size() * endings.size() > kMaxWorkers) return TooManyHosts();
    const size_t next = rest.find_first_of(absl::StrCat("[", kSeparators));
    const bool is_last = next == rest.npos || rest[next] != '[';
    Names longer(names.size() * endings.size());
    for (size_t i = 0; i < longer.size(); ++i) {
      longer[i] = is_last
                      ? names[i / endings.size()] + endings[i % endings.size()]
                      : names[i % names.size()] + endings[i / names.size()];
      if (longer[i].size() > kMaxNameLength) {
        return Invalid("has a name of more than ", kMaxNameLength,
                       " characters");
      }
    }
    names = std::move(longer);
  }
  return names;
}

absl::Status About(absl::string_view list, const absl::Status& error) {
  return Invalid(Quoted(list), " ", error.message());
}

}  // namespace

absl::StatusOr<Names> ExpandHostList(absl::string_view list) {
  Names hosts;
  for (absl::string_view rest = list;;) {
    rest.remove_prefix(
        std::min(rest.find_first_not_of(kSeparators), rest.size()));
    if (rest.empty()) break;
    const absl::StatusOr<Names> names = TakeItem(rest);
    if (!names.ok()) return About(list, names.status());
    hosts.insert(hosts.end(), names->begin(), names->end());
    if (hosts.size() > kMaxWorkers) return About(list, TooManyHosts());
  }
  if (hosts.empty()) {
    return About(list, Invalid("names no host"));
  }
  return hosts;
}

absl::StatusOr<std::vector<int>> ExpandTaskCounts(absl::string_view list) {
  std::vector<int> counts;
  for (absl::string_view item : absl::StrSplit(list, ',')) {
    std::optional<int64_t> hosts = 1;
    if (const size_t at = item.find("(x");
        at != item.npos && absl::ConsumeSuffix(&item, ")")) {
      hosts = ParseDigits(item.substr(at + 2));
      item = item.substr(0, at);
    }
    const std::optional<int64_t> tasks = ParseDigits(item);
    if (tasks.value_or(0) < 1 || hosts.value_or(0) < 1) {
      return About(list, Invalid("is not a list of counts, such as 4(x2),1"));
    }
    if (*tasks > kMaxDevicesPerWorker) {
      return About(list, Invalid("puts more than ", kMaxDevicesPerWorker,
                                 " tasks on a host, the limit for a worker"));
    }
    if (*hosts + std::ssize(counts) > kMaxWorkers) {
      return About(list, TooManyHosts());
    }
    counts.insert(counts.end(), *hosts, static_cast<int>(*tasks));
  }
  return counts;
}

}  // namespace muster::cluster
