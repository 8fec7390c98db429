#include "collectives/base/errors.h"

#include <algorithm>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace muster {
namespace {

constexpr absl::string_view kRanksPayload = "muster.v1/ranks";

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
    std::vector<int> sorted(ranks.begin(), ranks.end());
    std::ranges::sort(sorted);
    status.SetPayload(kRanksPayload, absl::Cord(absl::StrJoin(sorted, ",")));
  }
  return status;
}

absl::Status Extended(const absl::Status& error, absl::string_view more) {
  return Fault(error.code(), absl::StrCat(error.message(), more),
               RanksAtFault(error));
}

absl::Status FaultFromWire(int code, absl::string_view message,
                           absl::Span<const int> ranks) {
  const bool known =
      code > 0 && code <= static_cast<int>(absl::StatusCode::kUnauthenticated);
  return Fault(
      known ? static_cast<absl::StatusCode>(code) : absl::StatusCode::kUnknown,
      message, ranks);
}

}  // namespace collectives
}  // namespace muster
