#include "server/daemon/lifetime.h"

#include <sys/signalfd.h>
#include <unistd.h>

#include <csignal>

#include "server/loop/log.h"

namespace muster::server {

Lifetime::Lifetime(const Flags& flags)
    : parent_(flags.parent), ready_(flags.ready_fd) {
  if (flags.lease_fd >= 0) leases_.emplace(proto::UniqueFd(flags.lease_fd));
}

int Lifetime::CatchSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  if (leases_) {
    // A scheduler signals all of a job's processes, often so that they save
    // their state. For that they need their daemon.
    for (const int number : {SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2}) {
      std::signal(number, SIG_IGN);
    }
  } else {
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
  }
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  signals_ =
      proto::UniqueFd(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
  return signals_.get();
}

bool Lifetime::Hold() {
  outlived_ = leases_ && !leases_->Renew();
  signalfd_siginfo signal = {};
  return read(signals_.get(), &signal, sizeof(signal)) <= 0 && !outlived_ &&
         (parent_ == 0 || getppid() == parent_);
}

void Lifetime::OnWaiting(absl::string_view why) {
  if (leases_) leases_->Announce(proto::LeaseNews::kWaiting, why);
}

void Lifetime::OnReady(absl::string_view socket) {
  if (leases_) leases_->Announce(proto::LeaseNews::kReady, socket);
  if (ready_.valid() && write(ready_.get(), "\n", 1) != 1) {
    LogInfo("Nobody awaits it.");
  }
  ready_ = {};
}

void Lifetime::OnFailed(absl::string_view why) {
  if (leases_) leases_->Announce(proto::LeaseNews::kFailed, why);
}

}  // namespace muster::server
