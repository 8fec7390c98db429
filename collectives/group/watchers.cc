#include "collectives/group/watchers.h"

#include <algorithm>
#include <utility>

namespace muster::collectives {

void Watchers::Add(int rank, std::shared_ptr<Watcher> watcher) {
  Remove(rank, "watches anew");
  if (!error_.ok()) watcher->OnBroken(error_, /*left=*/false);
  locals_[view_.LocalOf(rank)] = {std::move(watcher)};
  any_ = true;
}

void Watchers::Remove(int rank, absl::string_view how) {
  const auto watcher = std::exchange(locals_[view_.LocalOf(rank)], {}).watcher;
  if (watcher == nullptr) return;
  watcher->OnBroken(error_.ok() ? view_.BlameLoss({rank}, how) : error_,
                    /*left=*/true);
}

void Watchers::OnBroken(const absl::Status& error) {
  if (broken()) return;
  error_ = error;
  for (const Local& local : locals_) {
    if (local.watcher) local.watcher->OnBroken(error, /*left=*/false);
  }
  Review();
}

void Watchers::OnHeard(int rank) {
  if (error_.ok()) return;
  locals_[view_.LocalOf(rank)].heard = true;
  Review();
}

void Watchers::OnWorkerHeard(int worker) {
  workers_[worker].heard = true;
  Review();
}

void Watchers::Review() {
  const auto is_awaited = [](const Local& local) {
    return local.watcher && !local.heard;
  };
  if (error_.ok() || std::any_of(locals_.begin(), locals_.end(), is_awaited))
    return;
  bool all_heard = true;
  for (int worker = 0; worker < view_.num_workers(); ++worker) {
    if (worker == view_.self || departures_.AllOn(worker)) continue;
    Peer& peer = workers_[worker];
    // Where nobody watches, a worker speaks only to those that wait for it.
    if ((any_ || peer.heard) && !std::exchange(peer.told, true))
      outbox_.SendInGroup(view_, worker, Heard{});
    all_heard &= peer.heard;
  }
  if (!all_heard) return;
  for (Local& local : locals_) {
    if (local.watcher) std::exchange(local, {}).watcher->OnAllHeard();
  }
}

}  // namespace muster::collectives
