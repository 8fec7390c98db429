#include "client/session/watches.h"

#include <utility>

#include "cluster/spec/stall_clock.h"

namespace muster::client {
namespace {

// A replica whose daemon freezes hears of that only after the heartbeat
// timeout, and then needs a moment.
constexpr absl::Duration kTimeToReact = absl::Milliseconds(500);

}  // namespace

void Watches::Add(const std::shared_ptr<Watch>& watch,
                  const absl::Status& error) {
  connection_.mutex.AssertHeld();
  if (!error.ok()) return Break(*watch, error);
  watch->id = connection_.NewId();
  watches_[watch->id] = watch;
  v1::Request request;
  request.mutable_watch()->set_id(watch->id);
  request.mutable_watch()->set_group(KeyOf(watch->subgroup.get()));
  connection_.Send(request);
}

void Watches::SendHeard(const Watch& watch) {
  connection_.mutex.AssertHeld();
  v1::Request request;
  request.mutable_heard()->set_watch(watch.id);
  request.mutable_heard()->set_group(KeyOf(watch.subgroup.get()));
  connection_.Send(request);
}

absl::Duration Watches::patience() const {
  connection_.mutex.AssertHeld();
  return connection_.silence_limit() + kTimeToReact;
}

void Watches::OnBroken(const v1::Broken& broken) {
  const auto found = watches_.find(broken.watch());
  if (found == watches_.end()) return;
  found->second->left = broken.left();
  Break(*found->second, Decode(broken.error()));
  if (broken.left()) watches_.erase(found);
}

void Watches::OnAllHeard(const v1::AllHeard& all_heard) {
  const auto entry = watches_.extract(all_heard.watch());
  if (!entry.empty()) entry.mapped()->all_heard = true;
}

void Watches::OnLost(
    absl::FunctionRef<absl::Status(const Subgroup*)> error_of) {
  connection_.mutex.AssertHeld();
  for (const auto& [id, watch] : std::exchange(watches_, {})) {
    watch->left = connection_.closing();
    Break(*watch, error_of(watch->subgroup.get()));
  }
}

void Watches::Break(Watch& watch, const absl::Status& error) {
  if (watch.broken) return;
  watch.error = error;
  watch.patience_ends = cluster::MonotonicNow() + patience();
  watch.broken = true;
  if (watch.on_broken) watch.on_broken(watch);
}

}  // namespace muster::client
