// The client's end of proto/shm/local_channel.h.

#include "proto/shm/local_channel.h"

#include <poll.h>
#include <sched.h>

#include <optional>
#include <span>
#include <tuple>
#include <utility>

#include "client/channel/channel.h"
#include "client/os/fork_guard.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/base/cpu_quota.h"
#include "proto/shm/ring.h"
#include "proto/shm/spin_guard.h"

namespace muster::client {
namespace {

// A small call is over in less, and so costs no sleep and no wake-up.
constexpr absl::Duration kSpin = absl::Microseconds(300);
// Only a thread that sleeps hears of its daemon's death. Others look this
// often.
constexpr absl::Duration kLivenessPeriod = absl::Milliseconds(20);
// The daemon cannot wake a thread that sleeps on a peer's word.
constexpr absl::Duration kPeerSleep = absl::Milliseconds(1);

class LocalChannel final : public Channel {
 public:
  explicit LocalChannel(const std::string& socket)
      : socket_([&] { return proto::ConnectTo(socket); }) {}

  ~LocalChannel() override {
    if (requests_) shared().abandoned = 1;
  }

  bool Open(uint64_t incarnation, bool any_user) {
    // Anyone can take an abstract name, so find out who has.
    if (socket_.fd() < 0 ||
        (!any_user && !proto::PeerIsTrusted(socket_.fd()))) {
      return false;
    }
    const proto::UniqueFd memory =
        proto::CreateSharedMemory("muster-channel", proto::kChannelBytes);
    mapping_.emplace(memory.get(), proto::kChannelBytes);
    if (mapping_->data() == nullptr) return false;
    requests_.emplace(shared().requests);
    replies_.emplace(shared().replies);
    return proto::SendNote(
        socket_.fd(), {proto::Note::Kind::kOpen, incarnation}, memory.get());
  }

  void Send(v1::Request& request, absl::Span<const std::byte> data) override {
    std::string own;
    if (!request.data().empty()) own.swap(*request.mutable_data());
    std::ignore = request.SerializeToString(&message_);
    requests_->Write(std::as_bytes(std::span(message_)),
                     data.empty() ? std::as_bytes(std::span(own))
                                  : std::span(data.data(), data.size()));
    if (requests_->Flush()) WakeDaemon();
  }

  absl::StatusOr<bool> Receive(v1::Reply& reply) override {
    if (requests_->Flush()) WakeDaemon();
    // Looked at first, so that what it wrote before it went is still read.
    const bool closed = IsClosed();
    const bool had_bytes = replies_->CanRead();
    const proto::RingReader::Result result = replies_->Read(record_);
    if (had_bytes && replies_->writer_blocked()) WakeDaemon();
    if (result == proto::RingReader::Result::kEmpty) {
      if (closed) return absl::UnavailableError("has died");
      return false;
    }
    if (result == proto::RingReader::Result::kCorrupt ||
        !reply.ParseFromString(record_.message)) {
      return absl::UnavailableError("has sent a malformed reply");
    }
    if (!record_.data.empty()) reply.mutable_data()->swap(record_.data);
    return true;
  }

  void Wait(absl::Duration most, std::optional<PeerStep> step) override {
    if (const int core = sched_getcpu(); core != shared().client_core)
      shared().client_core = core;
    const absl::Time start = cluster::MonotonicNow();
    absl::Time now = start;
    const bool is_invited = !step && shared().invited != 0;
    if (is_invited) shared().invited = 0;
    while (!is_invited && now - start < std::min(kSpin, most) &&
           spin_guard_.MaySpin(now) && quota_.AllowsSpinning(now)) {
      if (HasNews() || (step && *step->word != step->seen)) return;
      sched_yield();
      const absl::Time before = std::exchange(now, cluster::MonotonicNow());
      spin_guard_.Record(before, now);
    }
    const absl::Duration left = most - (now - start);
    if (left <= absl::ZeroDuration()) return;
    std::atomic<uint32_t>& asleep =
        step ? *step->asleep : shared().client_asleep;
    asleep.store(1);
    if (!HasNews()) Sleep(left, step);
    asleep.store(0);
  }

  std::byte* staging() const override {
    return mapping_->data() + proto::kStagingOffset;
  }

  bool Share(uint64_t buffer, int memfd) override {
    return proto::SendNote(socket_.fd(), {proto::Note::Kind::kShare, buffer},
                           memfd);
  }

  proto::UniqueFd TakeArea(uint64_t id) override {
    while (!areas_.contains(id)) {
      if (!proto::TakeNote(socket_.fd(), areas_)) return {};
    }
    return std::move(areas_.extract(id).mapped());
  }

 private:
  proto::Channel& shared() const {
    return *reinterpret_cast<proto::Channel*>(mapping_->data());
  }

  // Without the lock, so it looks at the requests' ring and not at its writer.
  bool HasNews() const {
    const proto::Ring& requests = shared().requests;
    return replies_->CanRead() ||
           (requests.blocked != 0 &&
            requests.written - requests.read < proto::kRingBytes);
  }

  void Sleep(absl::Duration most, std::optional<PeerStep> step) {
    if (step) {
      proto::SleepOn(*step->word, step->seen,
                     absl::ToChronoNanoseconds(std::min(most, kPeerSleep)));
    } else if (!proto::SleepOn(socket_.fd(), absl::ToChronoNanoseconds(most),
                               areas_)) {
      closed_ = true;
    }
  }

  void WakeDaemon() {
    proto::LowerAndWake(shared().daemon_asleep, socket_.fd());
  }

  bool IsClosed() {
    const absl::Time now = cluster::MonotonicNow();
    if (!closed_ && now >= next_liveness_check_) {
      next_liveness_check_ = now + kLivenessPeriod;
      pollfd watched = {.fd = socket_.fd(), .events = POLLRDHUP};
      closed_ = poll(&watched, 1, 0) > 0;
    }
    return closed_;
  }

  const PrivateSocket socket_;
  std::optional<proto::Mapping> mapping_;
  std::optional<proto::RingWriter> requests_;
  std::optional<proto::RingReader> replies_;

  // The reading thread's.
  proto::SpinGuard spin_guard_;
  collectives::CpuQuota quota_;
  absl::Time next_liveness_check_ = absl::InfinitePast();
  bool closed_ = false;
  proto::Areas areas_;

  // Kept from one message to the next for their capacity.
  std::string message_;
  proto::Record record_;
};

}  // namespace

std::unique_ptr<Channel> OpenLocalChannel(const std::string& socket,
                                          uint64_t incarnation) {
  auto channel = std::make_unique<LocalChannel>(socket);
  // The user vouches for a path that they name. One that comes with an
  // incarnation is from a daemon's status, and so perhaps of another host: here
  // anyone may be listening at it.
  const bool any_user = incarnation == 0 && !socket.starts_with('@');
  if (!channel->Open(incarnation, any_user)) return nullptr;
  return channel;
}

}  // namespace muster::client
