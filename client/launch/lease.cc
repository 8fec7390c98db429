#include "client/launch/lease.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/os/fork_guard.h"
#include "client/os/interruption.h"
#include "cluster/host/stderr_writer.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/base/mutex.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"
#include "collectives/base/warning_timer.h"
#include "proto/shm/lease.h"
#include "proto/shm/local_channel.h"

namespace muster::client {
namespace {

using Lease = std::unique_ptr<PrivateSocket>;

constexpr int kLookMilliseconds = 20;
// A little more than a daemon may take to drain.
constexpr absl::Duration kDrainLimit = absl::Seconds(8);

bool AwaitNews(const Lease& lease, int milliseconds) {
  pollfd watched = {.fd = lease->fd(), .events = POLLIN};
  return poll(&watched, 1, milliseconds) > 0;
}

// What lasts as long as the process. A forked child has a new one, and never
// touches its parent's.
class HeldLeases {
 public:
  static HeldLeases& OfThisProcess() {
    static std::atomic<HeldLeases*> current = [] {
      std::atexit([] { OfThisProcess().Release(); });
      return new HeldLeases;
    }();
    HeldLeases* known = current;
    if (known->generation_ == ForkGeneration()) return *known;
    auto fresh = std::make_unique<HeldLeases>();
    return current.compare_exchange_strong(known, fresh.get())
               ? *fresh.release()
               : *known;
  }

  void Keep(const std::string& name, Lease lease) {
    const MutexLock lock(mutex_);
    leases_[name] = std::move(lease);
  }

  void Keep(Process daemon) {
    const MutexLock lock(mutex_);
    std::erase_if(daemons_,
                  [](const Process& old) { return old.Poll().has_value(); });
    daemons_.push_back(std::move(daemon));
  }

 private:
  // When the last process has gone, a scheduler kills whatever is left, though
  // the daemon may still owe its peers the end of a call.
  void Release() {
    const MutexLock lock(mutex_);
    const absl::Time deadline = cluster::MonotonicNow() + kDrainLimit;
    for (const auto& [name, lease] : leases_) {
      shutdown(lease->fd(), SHUT_WR);
      while (!AwaitNews(lease, kLookMilliseconds) &&
             cluster::MonotonicNow() < deadline) {
      }
    }
  }

  const uint64_t generation_ = ForkGeneration();
  Mutex mutex_;
  std::map<std::string, Lease> leases_ ABSL_GUARDED_BY(mutex_);
  std::vector<Process> daemons_ ABSL_GUARDED_BY(mutex_);
};

Lease NewLeaseSocket() {
  return std::make_unique<PrivateSocket>([] {
    return proto::UniqueFd(
        socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  });
}

class LeaseTaker {
 public:
  using Start = absl::FunctionRef<absl::StatusOr<Process>(int)>;

  LeaseTaker(const LeaseTerms& terms, Start start)
      : terms_(terms),
        start_(start),
        address_(*proto::SocketAddress::Parse(terms.name)) {}

  absl::StatusOr<Tenancy> Take() {
    const absl::Time began = cluster::MonotonicNow();
    collectives::WarningTimer warning(began);
    for (;;) {
      MUSTER_RETURN_IF_ERROR(lease_ ? Listen() : Apply());
      if (socket_) return Tenancy{*socket_, std::move(lease_)};
      if (Interruption::HasCome()) return Interrupted();
      const absl::Duration waited = cluster::MonotonicNow() - began;
      if (waited >= terms_.timeout) {
        return absl::DeadlineExceededError(absl::StrCat(
            "Timeout in connect after ",
            collectives::FormatSeconds(terms_.timeout), ".\n  ", awaited_));
      }
      if (warning.IsDue(began + waited)) {
        cluster::WriteToStderr(absl::StrCat("muster: connect has waited ",
                                            collectives::FormatSeconds(waited),
                                            ":\n  ", awaited_, "\n"));
      }
    }
  }

 private:
  // One try for a lease.
  absl::Status Apply() {
    Lease listener = NewLeaseSocket();
    Lease lease = NewLeaseSocket();
    if (listener->fd() < 0 || lease->fd() < 0) {
      return absl::ErrnoToStatus(errno, "Cannot create a socket");
    }
    started_ = terms_.may_start &&
               bind(listener->fd(), address_.get(), address_.size) == 0;
    if (started_ && terms_.is_forestalled && terms_.is_forestalled()) {
      socket_ = "";
      return absl::OkStatus();
    }
    if (started_) listen(listener->fd(), SOMAXCONN);
    if (connect(lease->fd(), address_.get(), address_.size) != 0) {
      awaited_ =
          "the first of the job's processes on this host has not "
          "started its daemon";
      absl::SleepFor(absl::Milliseconds(kLookMilliseconds));
      return absl::OkStatus();
    }
    if (!proto::PeerIsTrusted(lease->fd())) {
      return absl::PermissionDeniedError(absl::StrCat(
          "Another user has taken this job's socket, ", terms_.name, "."));
    }
    lease_ = std::move(lease);
    awaited_ = "this host's daemon is starting, or the last one is stopping";
    if (!started_) return absl::OkStatus();
    MUSTER_ASSIGN_OR_RETURN(Process daemon, start_(listener->fd()));
    HeldLeases::OfThisProcess().Keep(std::move(daemon));
    return absl::OkStatus();
  }

  // Waits a moment for the daemon's next packet.
  absl::Status Listen() {
    if (!AwaitNews(lease_, kLookMilliseconds)) return absl::OkStatus();
    std::string packet(proto::kMaxLeaseNewsBytes, '\0');
    const ssize_t size = recv(lease_->fd(), packet.data(), packet.size(), 0);
    if (size <= 0) {
      // Another's daemon may have been on its way out.
      lease_ = nullptr;
      if (!started_) return absl::OkStatus();
      return absl::UnavailableError(
          "This host's daemon ended before it was ready. Any reason is on "
          "stderr.");
    }
    const std::string text = packet.substr(1, size - 1);
    switch (static_cast<proto::LeaseNews>(packet[0])) {
      case proto::LeaseNews::kWaiting:
        awaited_ = text;
        return absl::OkStatus();
      case proto::LeaseNews::kReady:
        socket_ = text;
        if (terms_.lasts_for_process)
          HeldLeases::OfThisProcess().Keep(terms_.name, std::move(lease_));
        return absl::OkStatus();
      default:
        return absl::UnavailableError(
            absl::StrCat("This host's daemon cannot start: ", text));
    }
  }

  const LeaseTerms& terms_;
  const Start start_;
  const proto::SocketAddress address_;

  Lease lease_;
  bool started_ =
      false;  // Whether lease_ is on a daemon that this one started.
  std::string awaited_;
  std::optional<std::string> socket_;
};

}  // namespace

absl::StatusOr<Tenancy> TakeLease(
    const LeaseTerms& terms,
    absl::FunctionRef<absl::StatusOr<Process>(int listener)> start) {
  return LeaseTaker(terms, start).Take();
}

}  // namespace muster::client
