#include "server/peer/enrollment.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cluster/spec/spec.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"
#include "muster/v1/resolver.pb.h"
#include "server/codec/methods.h"
#include "server/codec/wire_message.h"

namespace muster::server {
namespace {

constexpr int64_t kMostEnrollmentBytes = 4096;
constexpr int64_t kMostWorkerListBytes = int64_t{512} * cluster::kMaxWorkers;

struct EnrollmentForm {
  cluster::Enrollment enrollment;
  std::string first_host;
};

absl::StatusOr<EnrollmentForm> DecodeEnrollment(const collectives::Bytes& wire,
                                                const std::string& seen_from) {
  v1::Enrollment message;
  const auto at = [&message](const std::string& host) {
    return cluster::Address::Parse(
        cluster::Address{host, message.port()}.ToString());
  };
  if (Parse(wire, kMostEnrollmentBytes, message) && !seen_from.empty()) {
    const auto address =
        at(message.host().empty() ? seen_from : message.host());
    const auto first = at(message.first_host());
    if (address.ok() && first.ok()) {
      return EnrollmentForm{
          {message.cluster(), message.size(), message.first_rank(),
           message.local_size(), *address},
          first->host};
    }
  }
  return absl::FailedPreconditionError(
      "A worker must enroll over TCP, with a valid Enrollment.");
}

WireMessage EncodeEnrollment(const cluster::Enrollment& enrollment,
                             const std::string& first_host) {
  v1::Enrollment message;
  message.set_cluster(enrollment.cluster);
  message.set_size(enrollment.size);
  message.set_first_rank(enrollment.first_rank);
  message.set_local_size(enrollment.local_size);
  message.set_port(enrollment.address.port);
  message.set_host(enrollment.address.host);
  message.set_first_host(first_host);
  return Serialize(message);
}

// Empty if it makes no sense.
std::vector<cluster::Address> DecodeAddresses(const v1::WorkerList& list) {
  std::vector<cluster::Address> addresses;
  for (const std::string& text : list.addresses()) {
    const absl::StatusOr<cluster::Address> address =
        cluster::Address::Parse(text);
    if (!address.ok()) return {};
    addresses.push_back(*address);
  }
  if (list.addresses_size() > cluster::kMaxWorkers || list.self() < 0 ||
      list.self() >= list.addresses_size()) {
    return {};
  }
  return addresses;
}

}  // namespace

class EnrollmentServer::PendingWorker final : private Stream::Handler {
 public:
  PendingWorker(EnrollmentServer& server, Stream stream)
      : enrollment_server_(server), stream_(std::move(stream)) {
    stream_.SetHandler(*this);
  }

  bool enrolled() const { return first_rank_.has_value(); }

  void SendHeartbeat() {
    if (enrolled()) stream_.Write(Serialize(v1::WorkerList()));
  }

  // `missing` is empty once the list is complete.
  void Tell(const std::string& missing) {
    if (!enrolled() || std::exchange(told_, missing) == missing) return;
    const cluster::Registry& registry = enrollment_server_.registry_;
    v1::WorkerList list;
    list.set_missing(missing);
    if (registry.complete()) {
      list.set_self(registry.IndexOf(*first_rank_));
      for (const cluster::Address& address : registry.addresses()) {
        list.add_addresses(address.ToString());
      }
    }
    stream_.Write(Serialize(list));
  }

 private:
  void OnMessage(const collectives::Bytes& message) override {
    if (enrolled()) return Leave();
    const absl::StatusOr<EnrollmentForm> form =
        DecodeEnrollment(message, stream_.peer_host());
    const absl::Status status = form.ok()
                                    ? enrollment_server_.registry_.Add(
                                          form->enrollment, form->first_host)
                                    : form.status();
    if (!status.ok()) {
      stream_.Finish(status);
      return Leave();
    }
    first_rank_ = form->enrollment.first_rank;
  }
  void OnClosed(const absl::Status& /*status*/) override { Leave(); }

  void Leave() {
    if (enrolled()) enrollment_server_.registry_.Remove(*first_rank_);
    enrollment_server_.pending_.remove_if(
        [self = this](const PendingWorker& other) { return &other == self; });
  }

  EnrollmentServer& enrollment_server_;
  Stream stream_;
  std::optional<int> first_rank_;
  std::optional<std::string> told_;
};

EnrollmentServer::EnrollmentServer(cluster::Registry registry)
    : registry_(std::move(registry)) {}

EnrollmentServer::~EnrollmentServer() = default;

void EnrollmentServer::Accept(Stream stream) {
  if (pending_.size() >= size_t{2} * cluster::kMaxWorkers) {
    // The oldest that has yet to speak is the likeliest never to.
    const auto silent = std::find_if(
        pending_.begin(), pending_.end(),
        [](const PendingWorker& other) { return !other.enrolled(); });
    if (silent == pending_.end()) return;
    pending_.erase(silent);
  }
  pending_.emplace_back(*this, std::move(stream));
}

void EnrollmentServer::Tick(absl::Time now, absl::Duration heartbeat_interval) {
  if (now >= next_heartbeat_) {
    next_heartbeat_ = now + heartbeat_interval;
    for (PendingWorker& worker : pending_) worker.SendHeartbeat();
  }
  const std::string missing =
      registry_.complete() ? "" : registry_.DescribeMissing();
  for (PendingWorker& worker : pending_) worker.Tell(missing);
}

EnrollmentClient::EnrollmentClient(EventLoop& loop,
                                   const cluster::Credentials& credentials,
                                   const cluster::Address& first,
                                   cluster::Enrollment enrollment,
                                   Events events)
    : first_(first),
      enrollment_(std::move(enrollment)),
      events_(std::move(events)),
      dialer_(loop, credentials,
              {.candidates = {first},
               .method = kEnrollMethod,
               .name = "the first worker"}) {}

void EnrollmentClient::Tick() {
  if (answered_ || !dialer_.due()) return;
  if (stream_) return OnClosed(NoAnswer());
  absl::StatusOr<Stream> stream = dialer_.Dial();
  if (!stream.ok()) return OnClosed(stream.status());
  if (!*stream) return;
  stream_ = *std::move(stream);
  stream_.SetHandler(*this);
  stream_.Write(EncodeEnrollment(enrollment_, first_.host));
}

void EnrollmentClient::OnMessage(const collectives::Bytes& message) {
  v1::WorkerList list;
  const bool parsed = Parse(message, kMostWorkerListBytes, list).has_value();
  if (parsed && list.ByteSizeLong() == 0) return;  // A heartbeat.
  const std::vector<cluster::Address> addresses = DecodeAddresses(list);
  if (!parsed || addresses.empty() == list.missing().empty()) {
    answered_ = false;
    return OnClosed(
        absl::FailedPreconditionError("It sent a malformed list of workers."));
  }
  answered_ = true;
  dialer_.OnAnswered();
  if (!addresses.empty()) return events_.listed(addresses, list.self());
  events_.waiting(
      collectives::Printable(list.missing(), collectives::kMaxReasonBytes));
}

void EnrollmentClient::OnClosed(const absl::Status& status) {
  stream_ = {};
  std::string refusal;
  std::string hint;
  if (std::exchange(answered_, false)) {
    dialer_.OnLost();
  } else {
    refusal = dialer_.OnFailed(status);
    if (dialer_.dialled().host.empty() && refusal.empty() &&
        status != NoAnswer()) {
      hint = absl::StrCat(", as ", status.message());
    }
  }
  events_.waiting(absl::StrCat(
      "the daemon of rank 0 (", first_.ToString(),
      refusal.empty() ? ") does not answer" : ") refuses this one: ", refusal,
      hint));
}

}  // namespace muster::server
