#include "server/dialer.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cluster/tls_probe.h"
#include "collectives/fault.h"
#include "collectives/limits.h"
#include "server/log.h"

namespace muster::server {
namespace {

constexpr absl::Duration kLeastBackoff = absl::Milliseconds(20);
constexpr absl::Duration kMostBackoff = absl::Milliseconds(400);
// Bad credentials take a person to mend, and gRPC logs each failed handshake.
constexpr absl::Duration kMostRefusedBackoff = absl::Seconds(4);
// Long enough for a name server that loses a query, and for a lost SYN or two.
constexpr absl::Duration kDialTimeout = absl::Seconds(8);

}  // namespace

Dialer::Dialer(EventLoop& loop, const cluster::Credentials& credentials,
               Target target)
    : loop_(loop), credentials_(credentials), target_(std::move(target)) {}

Stream Dialer::Dial() {
  next_attempt_ = loop_.now() + kDialTimeout;
  return Stream::Dial(loop_, target_.address, target_.method, credentials_);
}

void Dialer::OnAnswered() {
  backoff_ = absl::ZeroDuration();
  last_complaint_.clear();
  tls_fault_ = absl::OkStatus();
}

void Dialer::OnLost() { next_attempt_ = loop_.now() + kLeastBackoff; }

std::string Dialer::OnFailed(const absl::Status& error) {
  const absl::Status cause = Explain(error);
  const bool distrusted = absl::IsUnauthenticated(cause);
  backoff_ =
      std::clamp(2 * backoff_, kLeastBackoff,
                 distrusted || absl::StrContains(cause.message(), "andshake")
                     ? kMostRefusedBackoff
                     : kMostBackoff);
  next_attempt_ = loop_.now() + backoff_;

  const bool refused = distrusted || absl::IsFailedPrecondition(cause);
  const std::string reason =
      collectives::Printable(cause.message(), collectives::kMaxReasonBytes);
  const std::string whom =
      absl::StrCat(target_.name, " at ", target_.address.ToString());
  if (std::exchange(last_complaint_, reason) != reason &&
      !target_.name.empty()) {
    if (refused) {
      LogError(absl::StrCat("Refused by ", whom, ": ", reason));
    } else {
      LogInfo(absl::StrCat("Waiting for ", whom, " (", reason, ")."));
    }
  }
  return refused ? reason : "";
}

// A probe blocks, so what it finds explains the failures after this one.
absl::Status Dialer::Explain(const absl::Status& error) {
  if (probe_.valid() &&
      probe_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    tls_fault_ = probe_.get();
  }
  if (!target_.probes || !cluster::MayBeTlsFault(error)) {
    tls_fault_ = absl::OkStatus();
    return error;
  }
  if (!probe_.valid()) {
    probe_ = std::async(std::launch::async, cluster::ProbeTls, target_.address,
                        credentials_.tls);
  }
  return tls_fault_.ok() ? error : tls_fault_;
}

}  // namespace muster::server
