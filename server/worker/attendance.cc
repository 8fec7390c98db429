#include "server/worker/attendance.h"

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"

namespace muster::server {
namespace {

// A member whose links closed before the view came has most likely died, which
// is owed to its peers within a second. This leaves it time to connect again.
constexpr absl::Duration kReconnectGrace = absl::Milliseconds(800);

}  // namespace

void Attendance::OnView(const cluster::View& view) {
  group_key_ = view.group_key;
  since_ = clock_.awake();
  workers_.clear();
  awaited_.clear();
  for (const cluster::Member& member : view.members) {
    workers_[member.worker] = member.worker_incarnation;
    if (member.worker != self_.index) awaited_.insert(member.worker);
  }
}

// A worker that has restarted knows the view too, but is not the one in it.
void Attendance::OnFrame(int worker, uint64_t group_key) {
  if (!awaited_.empty() && group_key == group_key_ &&
      peers_.connected(worker) &&
      IsInView(worker, peers_.incarnation(worker))) {
    awaited_.erase(worker);
  }
}

bool Attendance::IsInView(int worker, uint64_t incarnation) const {
  const auto found = workers_.find(worker);
  return found != workers_.end() && found->second == incarnation;
}

std::vector<FailureDetector::Loss> Attendance::TakeLosses() {
  const absl::Duration waited = clock_.awake() - since_;
  const bool is_late = waited > self_.spec.heartbeat_timeout;
  std::vector<FailureDetector::Loss> losses;
  for (const int worker : awaited_) {
    const bool connected = peers_.connected(worker);
    const uint64_t incarnation = peers_.incarnation(worker);
    if (connected && incarnation > workers_.at(worker)) {
      losses.push_back({worker, "has restarted"});
    } else if (connected && is_late) {
      losses.push_back(
          {worker, "has not heard of this epoch from the resolver"});
    } else if (!connected && (is_late || (incarnation == workers_.at(worker) &&
                                          waited > kReconnectGrace))) {
      losses.push_back(
          {worker,
           absl::StrCat("at ", self_.spec.workers[worker].address.ToString(),
                        " has no connection with ", self_.task().ToString())});
    }
  }
  for (const FailureDetector::Loss& loss : losses) awaited_.erase(loss.worker);
  return losses;
}

}  // namespace muster::server
