#include "server/daemon/leases.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>

#include <algorithm>

#include "cluster/host/process_state.h"
#include "proto/shm/local_channel.h"

namespace muster::server {

namespace {

// A launcher may bind each process to a core, and the daemon starts with its
// parent's. It serves them all, so it may run wherever any of them does.
void ShareProcessorsOf(pid_t holder) {
  cpu_set_t ours;
  cpu_set_t theirs;
  if (sched_getaffinity(holder, sizeof(theirs), &theirs) != 0 ||
      sched_getaffinity(0, sizeof(ours), &ours) != 0) {
    return;
  }
  CPU_OR(&ours, &ours, &theirs);
  // Each thread has a set of its own, and gRPC's have started by now.
  for (const pid_t thread : cluster::NumbersIn("/proc/self/task")) {
    sched_setaffinity(thread, sizeof(ours), &ours);
  }
}

}  // namespace

void Leases::Announce(proto::LeaseNews kind, absl::string_view text) {
  std::string news = static_cast<char>(kind) + std::string(text);
  news.resize(std::min(news.size(), proto::kMaxLeaseNewsBytes));
  if (std::exchange(news_, news) == news) return;
  for (const proto::UniqueFd& lease : leases_) Tell(lease);
  Accept();
}

bool Leases::Renew() {
  Accept();
  std::vector<pollfd> watched;
  watched.reserve(leases_.size());
  for (const proto::UniqueFd& lease : leases_) {
    watched.push_back({.fd = lease.get(), .events = POLLIN});
  }
  const int ended = poll(watched.data(), watched.size(), 0);
  // The last ones stay open, so that their holders can wait for the exit.
  expired_ |= ended == std::ssize(leases_);
  if (expired_) return false;
  for (size_t i = watched.size(); i-- > 0;) {
    if (watched[i].revents != 0) leases_.erase(leases_.begin() + i);
  }
  if (ended > 0) LeaveStarter();
  return true;
}

// The starter's stderr may be a pipe. Its script cannot go on until that is
// closed, while another's next program may wait for it, with a lease.
void Leases::LeaveStarter() {
  const auto is_starters = [this](const proto::UniqueFd& lease) {
    return proto::PidOfPeer(lease.get()) == starter_;
  };
  if (starter_ == 0 ||
      std::any_of(leases_.begin(), leases_.end(), is_starters)) {
    return;
  }
  const proto::UniqueFd nowhere(open("/dev/null", O_WRONLY | O_CLOEXEC));
  if (dup2(nowhere.get(), STDERR_FILENO) >= 0) starter_ = 0;
}

void Leases::Accept() {
  while (!expired_) {
    proto::UniqueFd lease(accept4(listener_.get(), nullptr, nullptr,
                                  SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!lease.valid()) return;
    if (!proto::PeerIsTrusted(lease.get())) continue;
    ShareProcessorsOf(proto::PidOfPeer(lease.get()));
    Tell(lease);
    leases_.push_back(std::move(lease));
  }
}

void Leases::Tell(const proto::UniqueFd& lease) const {
  if (!news_.empty())
    send(lease.get(), news_.data(), news_.size(), MSG_NOSIGNAL);
}

}  // namespace muster::server
