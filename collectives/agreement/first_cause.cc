#include "collectives/agreement/first_cause.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "collectives/base/errors.h"
#include "collectives/base/status_macros.h"

namespace muster::collectives {
namespace {

// A line with the code and the ranks, and then the message.
constexpr absl::string_view kCausePayload = "muster.v1/cause";
constexpr int kCallsBeforeALook = 64;

}  // namespace

absl::Status CarriedBy(const absl::Status& error) {
  const auto payload = error.GetPayload(kCausePayload);
  if (!payload) return absl::OkStatus();
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(std::string(*payload), absl::MaxSplits('\n', 1));
  std::vector<int> numbers;
  for (const absl::string_view word : absl::StrSplit(parts.first, ',')) {
    int number = 0;
    if (absl::SimpleAtoi(word, &number)) numbers.push_back(number);
  }
  return FaultFromWire(numbers.front(), parts.second,
                       absl::MakeSpan(numbers).subspan(1));
}

absl::Status Carrying(absl::Status error, const absl::Status& cause) {
  if (cause.ok()) return error;
  error.SetPayload(kCausePayload, absl::Cord(absl::StrCat(
                                      static_cast<int>(cause.code()), ",",
                                      absl::StrJoin(RanksAtFault(cause), ","),
                                      "\n", cause.message())));
  return error;
}

absl::Status CauseOf(const GroupView& view, const absl::Status& error) {
  MUSTER_RETURN_IF_ERROR(CarriedBy(error));
  std::vector<int> ranks;
  for (const int rank : RanksAtFault(error)) {
    if (rank >= 0 && rank < view.size())
      ranks.push_back(ToInt(view.ToWorld(rank)));
  }
  return Fault(error.code(), error.message(), ranks);
}

absl::Status Following(const GroupView& view, const absl::Status& error,
                       const absl::Status& cause) {
  if (cause.ok()) return error;
  return Carrying(Fault(error.code(),
                        absl::StrCat(error.message(), "\n  It had been told: ",
                                     absl::StrReplaceAll(cause.message(),
                                                         {{"\n", "\n  "}})),
                        view.MembersAmong(RanksAtFault(cause))),
                  cause);
}

void LastErrors::Note(WorldRank rank, const absl::Status& cause, Kind kind,
                      bool asynchronous, absl::Time now) {
  const std::vector<int> blamed = RanksAtFault(cause);
  if (blamed.empty() ||
      std::count(blamed.begin(), blamed.end(), ToInt(rank)) > 0) {
    return;
  }
  Entry& entry = entries_[rank];
  if (entry.cause.ok() || kind > entry.kind) entry = {cause, kind};
  entry.last_told = now;
  entry.successes_to_forget = asynchronous ? kCallsBeforeALook : 1;
}

void LastErrors::Forget(WorldRank rank, absl::Time call_began) {
  const auto entry = entries_.find(rank);
  if (entry != entries_.end() && call_began > entry->second.last_told &&
      --entry->second.successes_to_forget == 0) {
    entries_.erase(entry);
  }
}

absl::Status LastErrors::Of(WorldRank rank) const {
  const auto entry = entries_.find(rank);
  return entry == entries_.end() ? absl::OkStatus() : entry->second.cause;
}

absl::Status LastErrors::ReasonToLeave(WorldRank rank,
                                       absl::string_view how) const {
  const auto entry = entries_.find(rank);
  const bool reacts =
      entry != entries_.end() && (how == kLeft || how == kCalledReform ||
                                  entry->second.kind != Kind::kGivenUp);
  return reacts ? entry->second.cause : absl::OkStatus();
}

bool LastErrors::LeavesInOrder(WorldRank rank, absl::string_view how) const {
  const auto entry = entries_.find(rank);
  return how == kLeft &&
         (entry == entries_.end() || entry->second.kind != Kind::kLoss);
}

}  // namespace muster::collectives
