#include "server/transport/dialer.h"

#include <algorithm>
#include <chrono>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cluster/security/tls_probe.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"
#include "server/loop/log.h"

namespace muster::server {
namespace {

constexpr absl::Duration kLeastBackoff = absl::Milliseconds(20);
constexpr absl::Duration kMostBackoff = absl::Milliseconds(400);
// Bad credentials take a person to mend.
constexpr absl::Duration kMostRefusedBackoff = absl::Seconds(4);
// Long enough for a lost SYN or two.
constexpr absl::Duration kDialTimeout = absl::Seconds(8);
// Short enough for links that have closed to be back before they are missed.
constexpr absl::Duration kSearchPatience = absl::Milliseconds(300);
constexpr size_t kMostLastResorts = 64;

}  // namespace

Dialer::Dialer(EventLoop& loop, const cluster::Credentials& credentials,
               Target target)
    : loop_(loop), credentials_(credentials), target_(std::move(target)) {}

void Dialer::Retarget(std::vector<cluster::Address> candidates) {
  SetCandidates(std::move(candidates));
  OnAnswered();
  dialled_ = {};
  last_resorts_.clear();
  next_attempt_ = absl::InfinitePast();
}

void Dialer::Hurry() {
  // Its query may have been lost, or the name server may only be slow.
  if (search_ && dialled_.host.empty() && !overtaken_search_)
    overtaken_search_ = std::exchange(search_, std::nullopt);
  backoff_ = absl::ZeroDuration();
  next_attempt_ = absl::InfinitePast();
}

absl::StatusOr<Stream> Dialer::Dial() {
  if (!search_) {
    search_.emplace(target_.candidates, last_resorts_);
    search_began_ = loop_.now();
  }
  const std::optional<absl::StatusOr<cluster::Address>> found = TakeFound();
  // While the name server is slow or down, its last answer serves.
  const bool has_old = !dialled_.host.empty();
  if (!found) {
    if (!has_old || loop_.now() - search_began_ < kSearchPatience) {
      return Stream();
    }
  } else if (found->ok()) {
    dialled_ = **found;
  } else if (absl::IsNotFound(found->status()) ||
             (!has_old && last_resorts_.empty())) {
    dialled_ = {};
    return absl::UnavailableError(found->status().message());
  } else if (!has_old) {
    dialled_ = last_resorts_.back();
  }
  next_attempt_ = loop_.now() + kDialTimeout;
  return Stream::Dial(loop_, dialled_, target_.method, credentials_,
                      target_.carries_tensors);
}

std::optional<absl::StatusOr<cluster::Address>> Dialer::TakeFound() {
  auto found = search_->Await(absl::ZeroDuration());
  if (!found && overtaken_search_) {
    const auto earlier = overtaken_search_->Await(absl::ZeroDuration());
    if (earlier) overtaken_search_.reset();
    if (earlier && earlier->ok()) found = earlier;
  }
  if (found) search_ = overtaken_search_ = std::nullopt;
  return found;
}

void Dialer::OnAnswered() {
  search_ = overtaken_search_ = std::nullopt;
  std::erase(last_resorts_, dialled_);
  backoff_ = absl::ZeroDuration();
  last_complaint_.clear();
  tls_fault_.reset();
}

void Dialer::WaitOn() { next_attempt_ = loop_.now() + kDialTimeout; }

void Dialer::OnLost() { next_attempt_ = loop_.now() + kLeastBackoff; }

std::string Dialer::OnFailed(const absl::Status& error) {
  const std::optional<absl::Status> cause = Explain(error);
  const bool distrusted = absl::IsUnauthenticated(cause.value_or(error));
  // While a probe is under way, the next failure will have its result.
  const bool lasting =
      distrusted || (cause && absl::StrContains(error.message(), "andshake"));
  backoff_ = std::clamp(2 * backoff_, kLeastBackoff,
                        lasting ? kMostRefusedBackoff : kMostBackoff);
  next_attempt_ = loop_.now() + backoff_;

  const bool refused = distrusted || absl::IsFailedPrecondition(error);
  if ((refused || error == NoAnswer()) && !dialled_.host.empty()) {
    std::erase(last_resorts_, dialled_);
    if (last_resorts_.size() == kMostLastResorts) last_resorts_.clear();
    last_resorts_.push_back(std::exchange(dialled_, {}));
  }
  if (!cause) return "";
  const std::string reason =
      collectives::Printable(cause->message(), collectives::kMaxReasonBytes);
  if (target_.explains_credentials() ||
      !(distrusted || cluster::MayBeTlsFault(error))) {
    Complain(reason, refused);
  }
  return refused ? reason : "";
}

void Dialer::Complain(const std::string& reason, bool refused) {
  if (std::exchange(last_complaint_, reason) == reason ||
      target_.name.empty()) {
    return;
  }
  const std::string whom =
      absl::StrCat(target_.name, " at ", target_.candidates[0].ToString());
  if (refused) {
    LogError(absl::StrCat("Refused by ", whom, ": ", reason));
  } else {
    LogInfo(absl::StrCat("Waiting for ", whom, " (", reason, ")."));
  }
}

// A probe blocks, so what it finds explains the failures after this one.
std::optional<absl::Status> Dialer::Explain(const absl::Status& error) {
  if (probe_.valid() &&
      probe_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    tls_fault_ = probe_.get();
  }
  if (target_.name.empty() || !target_.explains_credentials() ||
      !cluster::MayBeTlsFault(error)) {
    tls_fault_.reset();
    return error;
  }
  if (!probe_.valid()) {
    probe_ = std::async(std::launch::async, cluster::ProbeTls, dialled_,
                        credentials_.tls);
  }
  return tls_fault_ && tls_fault_->ok() ? error : tls_fault_;
}

absl::Status NoAnswer() { return absl::UnavailableError("no answer"); }

}  // namespace muster::server
