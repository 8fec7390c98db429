#include "collectives/group/attempts.h"

#include <cstddef>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "collectives/base/limits.h"
#include "collectives/base/stable_hash.h"

namespace muster::collectives {
namespace {

// A failure may be of a subgroup that no local replica will ever ask for.
constexpr size_t kMostFailures = size_t{16} * kMaxSubgroups;

// Never 0, which stands for the world.
uint64_t KeyOf(uint64_t kind, uint64_t number) {
  return StableHash(absl::StrCat(kind, "/", number)) | 1;
}

}  // namespace

uint64_t Attempts::KindOf(uint64_t parent, const std::vector<int>& ranks,
                          absl::string_view name) {
  return StableHash(
      absl::StrCat(parent, "/", absl::StrJoin(ranks, ","), "/", name));
}

bool Attempts::HasRoom(int local, uint64_t kind) const {
  return counts_[local].size() < kMaxSubgroupKinds ||
         counts_[local].contains(kind);
}

void Attempts::NoteFailure(uint64_t key, Failure failure) {
  if (!failures_.try_emplace(key, std::move(failure)).second) return;
  oldest_first_.push_back(key);
  if (oldest_first_.size() <= kMostFailures) return;
  failures_.erase(oldest_first_.front());
  oldest_first_.pop_front();
}

std::optional<Attempts::Turn> Attempts::Take(
    const Request& request, absl::Time now,
    absl::FunctionRef<std::optional<absl::Status>(uint64_t key)> look) {
  const uint64_t kind = request.kind;
  uint64_t number = 0;
  if (!HasRoom(request.local, kind)) {
    while (HasFailed(KeyOf(kind, number))) ++number;
    return Turn{KeyOf(kind, number)};
  }
  uint64_t& count = counts_[request.local][kind];
  const auto take = [&](uint64_t taken, absl::Status failure) {
    count = taken + 1;
    return Turn{KeyOf(kind, taken), std::move(failure)};
  };

  // The oldest failure that this request may have come too late for.
  std::optional<std::pair<uint64_t, absl::Status>> missed;
  for (number = count;; ++number) {
    const auto noted = failures_.find(KeyOf(kind, number));
    Failure failure;
    if (noted != failures_.end()) {
      failure = noted->second;
    } else if (const auto seen = look(KeyOf(kind, number)); seen) {
      if (seen->ok()) return take(number, absl::OkStatus());
      failure.error = *seen;
    } else {
      break;
    }
    if (failure.parent_calls && request.parent_calls > *failure.parent_calls) {
      continue;
    }
    // Trying again does not bring a member back.
    if (absl::IsUnavailable(failure.error) ||
        (failure.parent_calls && now - failure.heard < kRefusalRound)) {
      return take(number, failure.error);
    }
    if (!missed) missed.emplace(number, failure.error);
  }
  if (!missed || request.refused) return take(number, absl::OkStatus());
  if (request.may_wait) return std::nullopt;
  return take(missed->first, missed->second);
}

}  // namespace muster::collectives
