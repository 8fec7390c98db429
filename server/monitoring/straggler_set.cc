#include "server/monitoring/straggler_set.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

namespace muster::server {
namespace {

// A wait counts half after this long.
constexpr absl::Duration kWaitHalfLife = absl::Seconds(30);
// A rank takes another's place if it is this far ahead, in both ways.
constexpr double kLeadFactor = 1.5;
constexpr double kLeadSeconds = 0.1;

}  // namespace

void StragglerSet::Update(absl::Span<const absl::Duration> waits,
                          absl::Time now) {
  const double decay = std::exp2(
      -absl::FDivDuration(now - std::exchange(updated_, now), kWaitHalfLife));
  totals_.resize(waits.size());
  recent_.resize(waits.size());
  for (size_t rank = 0; rank < waits.size(); ++rank) {
    const absl::Duration before = std::exchange(totals_[rank], waits[rank]);
    recent_[rank] =
        decay * recent_[rank] + absl::ToDoubleSeconds(waits[rank] - before);
  }
  while (ranks_.size() < std::min(waits.size(), kMostRanks)) {
    ranks_.push_back(static_cast<int>(ranks_.size()));
  }
  for (int rank = 0; rank < std::ssize(waits); ++rank) {
    if (std::count(ranks_.begin(), ranks_.end(), rank) > 0) continue;
    int& least = *std::min_element(
        ranks_.begin(), ranks_.end(),
        [this](int one, int other) { return recent_[one] < recent_[other]; });
    if (recent_[rank] > kLeadFactor * recent_[least] + kLeadSeconds) {
      least = rank;
    }
  }
}

}  // namespace muster::server
