#include "collectives/group/departures.h"

#include "collectives/agreement/first_cause.h"

namespace muster::collectives {

void Departures::Add(const Departure& departure, absl::string_view how) {
  const int rank = departure.rank;
  error_.Update(departure.error);
  // The death that it reacted to may not have been heard of here yet.
  if (!departure.orderly && !departure.cause.ok() &&
      departure.cause == CauseOf(view_, departure.error)) {
    disorder_.Update(departure.error);
  }
  absl::Status error =
      WithCause(view_.BlameLoss({rank}, departure.event), departure.cause);
  if (!departure.orderly) disorder_.Update(error);
  if (!disorder_.ok()) error = disorder_;
  error_.Update(error);
  entries_.push_back({{.rank = rank,
                       .event = std::string(how),
                       .orderly = departure.orderly,
                       .cause = departure.cause},
                      departure.event,
                      error});
  by_rank_[rank] = &entries_.back();
  ++by_worker_[view_.members[rank].worker].left;
}

// A Recv from any rank may have been waiting for the very one that died, but
// not for one that left in good order, since a Send ends only once it is
// received.
absl::Status Departures::ErrorFor(int rank, int partner) const {
  if (partner != kAll)
    return Find(partner) ? Find(partner)->error : absl::OkStatus();
  if (!disorder_.ok()) return disorder_;
  const bool alone =
      std::ssize(entries_) + (Find(rank) ? 0 : 1) == view_.size();
  return alone ? error_ : absl::OkStatus();
}

absl::Status Departures::WithCause(const absl::Status& error,
                                   const absl::Status& cause) const {
  // A death in this group needs no further words.
  if (!disorder_.ok() && CauseOf(view_, disorder_) == cause) return disorder_;
  return Following(view_, error, cause);
}

}  // namespace muster::collectives
