#include "server/peer/link.h"

#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "cluster/spec/release.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"
#include "muster/v1/peer.pb.h"
#include "server/loop/log.h"
#include "server/worker/network.h"

namespace muster::server {
namespace {

// The kernel keeps the times of a connection no finer than this.
constexpr absl::Duration kKernelTick = absl::Milliseconds(10);

std::string NameOf(const cluster::ClusterSpec& spec, int index) {
  return index == kResolverIndex ? "the resolver"
                                 : spec.workers[index].task.ToString();
}

WireMessage SerializeHello(const cluster::ClusterSpec& spec,
                           const Hello& hello) {
  v1::Frame frame;
  v1::Hello& out = *frame.mutable_hello();
  out.set_cluster(spec.name);
  out.set_fingerprint(spec.Fingerprint());
  out.set_from(hello.from);
  out.set_to(hello.to);
  out.set_incarnation(hello.incarnation);
  out.set_control(hello.control);
  out.set_round(hello.round);
  out.set_attempt(hello.attempt);
  out.set_release(std::string(cluster::Release()));
  return Serialize(frame);
}

absl::StatusOr<Hello> ReadHello(const collectives::Bytes& message,
                                const cluster::ClusterSpec& spec, int self) {
  using collectives::kMaxNameBytes;
  v1::Frame frame;
  if (!Parse(message, 4 * kMaxNameBytes, frame) || !frame.has_hello()) {
    return absl::FailedPreconditionError(
        "The stream did not start with a Hello.");
  }
  const v1::Hello& hello = frame.hello();
  if (hello.release() != cluster::Release()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "A daemon of muster ", cluster::DescribeRelease(hello.release()),
        " cannot join one of muster ", cluster::Release(),
        ". Install one release on every host."));
  }
  if (hello.cluster() != spec.name) {
    return absl::FailedPreconditionError(
        absl::StrCat("A daemon of cluster \"",
                     collectives::Printable(hello.cluster(), kMaxNameBytes),
                     "\" cannot join another cluster, \"", spec.name, "\"."));
  }
  if (hello.fingerprint() != spec.Fingerprint()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "The daemons have different cluster files, though both say \"",
        spec.name,
        "\": the workers, the resolver, etcd and the heartbeat timeout must "
        "match."));
  }
  if (hello.from() < kResolverIndex ||
      std::cmp_greater_equal(hello.from(), spec.workers.size()) ||
      hello.to() != self) {
    return absl::FailedPreconditionError(
        absl::StrCat("The connection was meant for another task, but reached ",
                     NameOf(spec, self), "."));
  }
  return Hello{hello.from(),    hello.to(),    hello.incarnation(),
               hello.control(), hello.round(), hello.attempt()};
}

}  // namespace

Link::Link(EventLoop& loop, const cluster::ClusterSpec& spec, Hello hello,
           Events events)
    : loop_(loop), spec_(spec), hello_(hello), events_(std::move(events)) {}

void Link::Dial(Dialer::Target target,
                const cluster::Credentials& credentials) {
  if (dialer_) return dialer_->SetCandidates(std::move(target.candidates));
  const bool is_second = hello_.to != kResolverIndex && !hello_.control;
  // The log needs no word of one that is dialled together with the first.
  target.name = is_second && is_wanted_ ? "" : NameOf(spec_, hello_.to);
  target.carries_tensors = is_second;
  dialer_.emplace(loop_, credentials, std::move(target));
  Tick();
}

void Link::Redial(Dialer::Target target,
                  const cluster::Credentials& credentials) {
  if (!dialer_) return Dial(std::move(target), credentials);
  Reset();
  dialer_->Retarget(std::move(target.candidates));
  Tick();
}

void Link::Adopt(Stream stream, const Hello& other) {
  Open(std::move(stream));
  GoUp(other);
}

void Link::Open(Stream stream) {
  stream_ = std::move(stream);
  opened_ = loop_.now();
  ++hello_.attempt;
  stream_.SetHandler(*this);
  stream_.Write(SerializeHello(spec_, hello_));
}

void Link::GoUp(const Hello& other) {
  up_ = true;
  other_ = other;
  if (dialer_) dialer_->OnAnswered();
  for (auto& [tag, message] : std::exchange(waiting_, {})) {
    stream_.Write(std::move(message));
  }
  events_.up();
}

void Link::Send(WireMessage message, uint64_t tag) {
  if (up_) {
    stream_.Write(std::move(message));
  } else {
    waiting_.emplace_back(tag, std::move(message));
  }
}

void Link::DropWaiting(uint64_t tag) {
  std::erase_if(waiting_,
                [tag](const auto& entry) { return entry.first == tag; });
}

void Link::Reset() {
  stream_ = {};
  up_ = false;
  waiting_.clear();
  if (dialer_) dialer_->OnLost();
}

void Link::Tick(bool may_be_frozen) {
  if (dialer_ && stream_ && !up_ && may_be_frozen) return dialer_->WaitOn();
  if (!dialer_ || up_ || !is_wanted_ || !dialer_->due()) return;
  if (stream_) return FailDial(NoAnswer());
  absl::StatusOr<Stream> stream = dialer_->Dial();
  if (!stream.ok()) return FailDial(stream.status());
  if (*stream) Open(*std::move(stream));
}

void Link::Hurry() {
  const bool is_lost = dialer_ && !up_ && incarnation() != 0;
  // The other side would take the end of a dial that it has seen for a death.
  if (!is_lost || (stream_ && stream_.has_begun())) return;
  stream_ = {};
  dialer_->Hurry();
  Tick();
}

// gRPC does not say which socket is this link's. The side that dials has others
// to the same address, but those carry heartbeats, or else are left over from
// before this link.
std::optional<absl::Duration> Link::SilenceIn(
    const TcpActivity& activity) const {
  if (dialer_) {
    return activity.LongestSilence(
        dialer_->dialled(), cluster::MonotonicNow() - opened_ + kKernelTick);
  }
  return activity.LongestSilence({stream_.peer_host(), stream_.peer_port()},
                                 absl::InfiniteDuration());
}

void Link::OnMessage(const collectives::Bytes& message) {
  if (up_) {
    if (events_.message(message)) return;
    LogError(absl::StrCat("Closing the link to ", NameOf(spec_, hello_.to),
                          ", which sent a malformed message."));
    return OnClosed(absl::OkStatus());
  }
  const absl::StatusOr<Hello> other = ReadHello(message, spec_, hello_.from);
  if (!other.ok()) return FailDial(other.status());
  GoUp(*other);
}

void Link::OnClosed(const absl::Status& status) {
  if (!up_) return FailDial(status);
  Reset();
  events_.down("");
}

void Link::FailDial(const absl::Status& status) {
  stream_ = {};
  const std::string refusal = dialer_->OnFailed(status);
  if (!refusal.empty()) events_.down(refusal);
}

class LinkAcceptor::PendingHandshake final : private Stream::Handler {
 public:
  PendingHandshake(LinkAcceptor& acceptor, Stream stream)
      : acceptor_(acceptor), stream_(std::move(stream)) {
    stream_.SetHandler(*this);
  }

 private:
  void OnMessage(const collectives::Bytes& message) override {
    const absl::StatusOr<Hello> hello =
        ReadHello(message, acceptor_.spec_, acceptor_.self_);
    const absl::Status status =
        hello.ok() ? acceptor_.admit_(*hello, stream_) : hello.status();
    if (!status.ok()) {
      const std::string reason(status.message());
      if (std::exchange(acceptor_.last_complaint_, reason) != reason) {
        LogError("Refused a connection: " + reason);
      }
      stream_.Finish(status);
    }
    Leave();
  }
  void OnClosed(const absl::Status& /*status*/) override { Leave(); }

  void Leave() {
    acceptor_.pending_.remove_if([self = this](const PendingHandshake& other) {
      return &other == self;
    });
  }

  LinkAcceptor& acceptor_;
  Stream stream_;
};

LinkAcceptor::LinkAcceptor(const cluster::ClusterSpec& spec, int self,
                           Admit admit)
    : spec_(spec), self_(self), admit_(std::move(admit)) {}

LinkAcceptor::~LinkAcceptor() = default;

void LinkAcceptor::Add(Stream stream) {
  // Room for both links of every worker at once. The oldest is the likeliest
  // never to speak.
  if (pending_.size() >= size_t{2} * cluster::kMaxWorkers) pending_.pop_front();
  pending_.emplace_back(*this, std::move(stream));
}

absl::Status RefuseOldIncarnation(const cluster::ClusterSpec& spec,
                                  int worker) {
  return absl::FailedPreconditionError(
      absl::StrCat("This is an old incarnation of ", NameOf(spec, worker),
                   ": a daemon that started later has taken its place."));
}

}  // namespace muster::server
