#include "server/leases.h"

#include <poll.h>
#include <sched.h>
#include <sys/socket.h>

#include <algorithm>

#include "proto/local_channel.h"

namespace muster::server {

namespace {

// A launcher may bind each process to a core, and the daemon starts with its
// parent's. It serves them all, so it may run wherever any of them does.
void ShareProcessorsOf(int lease) {
  ucred holder = {};
  socklen_t size = sizeof(holder);
  cpu_set_t ours;
  cpu_set_t theirs;
  if (getsockopt(lease, SOL_SOCKET, SO_PEERCRED, &holder, &size) == 0 &&
      sched_getaffinity(holder.pid, sizeof(theirs), &theirs) == 0 &&
      sched_getaffinity(0, sizeof(ours), &ours) == 0) {
    CPU_OR(&ours, &ours, &theirs);
    sched_setaffinity(0, sizeof(ours), &ours);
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
  return true;
}

void Leases::Accept() {
  while (!expired_) {
    proto::UniqueFd lease(accept4(listener_.get(), nullptr, nullptr,
                                  SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!lease.valid()) return;
    if (!proto::PeerIsTrusted(lease.get())) continue;
    ShareProcessorsOf(lease.get());
    Tell(lease);
    leases_.push_back(std::move(lease));
  }
}

void Leases::Tell(const proto::UniqueFd& lease) const {
  if (!news_.empty())
    send(lease.get(), news_.data(), news_.size(), MSG_NOSIGNAL);
}

}  // namespace muster::server
