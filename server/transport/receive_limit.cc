#include "server/transport/receive_limit.h"

#include <grpc/grpc.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <iterator>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cluster/spec/stall_clock.h"

namespace muster::server {
namespace {

// Less than this between two looks may be pings, which complete no message.
constexpr int64_t kLeastCountedBytes = 256;
// A message that has come this far is looked at often.
constexpr int64_t kLargeMessageBytes = int64_t{4} << 20;

constexpr absl::Duration kLargeMessagePeriod = absl::Milliseconds(1);
constexpr absl::Duration kClientPeriod = absl::Milliseconds(5);
// The links of a large cluster would otherwise keep an idle daemon busy.
constexpr absl::Duration kPeriodPerLink = absl::Milliseconds(8);
constexpr absl::Duration kShortestLinkPeriod = absl::Milliseconds(50);
constexpr absl::Duration kLongestLinkPeriod = absl::Milliseconds(500);

int64_t BytesReceivedOn(int socket) {
  tcp_info info = {};
  socklen_t size = sizeof(info);
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  return static_cast<int64_t>(info.tcpi_bytes_received);
}

int64_t BytesUnreadOn(int socket) {
  int count = 0;
  ioctl(socket, FIONREAD, &count);
  return count;
}

}  // namespace

ReceiveLimit::Watch::Watch(ReceiveLimit& limit, const TcpConnection& connection,
                           grpc_call* call, Caller caller)
    : limit_(limit), inode_(connection.inode), call_(call) {
  grpc_call_ref(call_);
  const MutexLock lock(limit_.mutex_);
  meter_ = &limit_.meters_[inode_];
  if (meter_->calls.empty()) {
    meter_->socket = connection.socket;
    meter_->caller = caller;
    meter_->received = BytesReceivedOn(connection.socket);
  }
  meter_->calls.insert(call_);
  limit_.has_new_call_ = true;
}

ReceiveLimit::Watch::~Watch() {
  {
    const MutexLock lock(limit_.mutex_);
    meter_->calls.erase(call_);
    meter_->completed = true;  // The bytes so far may have been this call's.
    if (meter_->calls.empty()) limit_.meters_.erase(inode_);
  }
  grpc_call_unref(call_);
}

void ReceiveLimit::Watch::OnMessage() {
  meter_->completed.store(true, std::memory_order_relaxed);
}

void ReceiveLimit::OnIdle(absl::Time now) {
  if (now < due()) return;
  const MutexLock lock(mutex_);
  has_new_call_ = false;
  due_ = absl::InfiniteFuture();
  for (auto& [inode, meter] : meters_) {
    // Those that are nearly due go along, so that one wake-up serves many.
    if (now + kClientPeriod >= meter.due) {
      const absl::Duration period = Look(meter);
      meter.due = now + period;
      if (period > kShortestLinkPeriod)
        meter.due = cluster::StartOfPeriod(meter.due, period);
    }
    due_ = std::min(due_, meter.due);
  }
}

absl::Duration ReceiveLimit::Look(Meter& meter) const {
  const int64_t before =
      std::exchange(meter.received, BytesReceivedOn(meter.socket));
  // Each call may be receiving a message, and HTTP/2 and TLS add to those.
  const int64_t allowed =
      std::ssize(meter.calls) * (most_bytes_ + most_bytes_ / 64);
  if (meter.completed.exchange(false)) {
    meter.in_use = true;
    meter.unfinished = 0;
  } else if (meter.unfinished - meter.unread > allowed) {
    // gRPC had read those bytes by the last look, and has been idle since.
    EndCalls(meter);
    meter.unfinished = 0;
  } else if (meter.received - before >= kLeastCountedBytes) {
    meter.unfinished += meter.received - before;
  }
  meter.unread = meter.unfinished > allowed ? BytesUnreadOn(meter.socket) : 0;

  if (meter.unfinished >= kLargeMessageBytes && meter.received > before) {
    return kLargeMessagePeriod;
  }
  if (meter.caller == Caller::kClient || !meter.in_use) return kClientPeriod;
  return std::clamp(kPeriodPerLink * std::ssize(meters_), kShortestLinkPeriod,
                    kLongestLinkPeriod);
}

void ReceiveLimit::EndCalls(const Meter& meter) const {
  const std::string reason = absl::StrCat(
      "A message is larger than the daemon's limit of ", most_bytes_ >> 20,
      " MiB. Send a Call without data, and the daemon pulls its input in "
      "parts.");
  for (grpc_call* call : meter.calls) {
    grpc_call_cancel_with_status(call, GRPC_STATUS_RESOURCE_EXHAUSTED,
                                 reason.c_str(), /*reserved=*/nullptr);
  }
}

}  // namespace muster::server
