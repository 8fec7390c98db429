// The client's end of a muster.v1.Worker/Session stream.

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <deque>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/channel/channel.h"
#include "cluster/host/address_search.h"

namespace muster::client {
namespace {

class RemoteChannel final : public Channel {
 public:
  RemoteChannel(const DaemonAddress& address,
                DaemonAddress::Connection connection)
      : connection_(std::move(connection)) {
    address.Authorize(context_);
    stream_ =
        grpc::TemplatedGenericStub<v1::Request, v1::Reply>(connection_.channel)
            .PrepareCall(&context_, "/muster.v1.Worker/Session", &queue_);
    stream_->StartCall(Begin(writing_));
    stream_->Read(&incoming_, Begin(reading_));
  }

  ~RemoteChannel() override {
    context_.TryCancel();
    queue_.Shutdown();
    Event event;
    while (queue_.Next(&event.tag, &event.ok)) {
    }
  }

  void Send(v1::Request& request, absl::Span<const std::byte> data) override {
    outgoing_.push_back(std::move(request));
    if (!data.empty()) outgoing_.back().set_data(data.data(), data.size());
    WriteNext();
  }

  absl::StatusOr<bool> Receive(v1::Reply& reply) override {
    for (;;) {
      if (!event_) Wait(absl::ZeroDuration(), std::nullopt);
      if (!event_) return false;
      const auto [tag, ok] = *std::exchange(event_, std::nullopt);
      *static_cast<bool*>(tag) = false;
      if (tag == &finishing_) {
        return absl::UnavailableError(
            status_.ok() ? "has ended the session"
                         : absl::StrCat("has ended the session or died (",
                                        status_.error_message(), ")"));
      }
      if (tag == &writing_) {
        writable_ &= ok;
        WriteNext();
      } else if (ok) {
        reply.Swap(&incoming_);
        stream_->Read(&incoming_, Begin(reading_));
        return true;
      } else {
        writable_ = false;
        stream_->Finish(&status_, Begin(finishing_));
      }
    }
  }

  void Wait(absl::Duration most, std::optional<PeerStep> /*step*/) override {
    const gpr_timespec deadline =
        most <= absl::ZeroDuration()
            ? gpr_time_0(GPR_CLOCK_MONOTONIC)
            : gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                           gpr_time_from_micros(absl::ToInt64Microseconds(most),
                                                GPR_TIMESPAN));
    Event event;
    if (!event_ && queue_.AsyncNext(&event.tag, &event.ok, deadline) ==
                       grpc::CompletionQueue::GOT_EVENT) {
      event_ = event;
    }
  }

 private:
  struct Event {
    void* tag = nullptr;
    bool ok = false;
  };

  // An operation's tag is the flag that says it is under way.
  static void* Begin(bool& flag) {
    flag = true;
    return &flag;
  }

  void WriteNext() {
    if (writing_ || !writable_ || outgoing_.empty()) return;
    stream_->Write(outgoing_.front(), Begin(writing_));
    outgoing_.pop_front();
  }

  const DaemonAddress::Connection connection_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::Request, v1::Reply>>
      stream_;
  std::optional<Event> event_;  // The reading thread's.
  std::deque<v1::Request> outgoing_;
  v1::Reply incoming_;
  grpc::Status status_;
  bool writable_ = true;
  bool writing_ = false;
  bool reading_ = false;
  bool finishing_ = false;
};

}  // namespace

std::unique_ptr<Channel> OpenRemoteChannel(const DaemonAddress& address) {
  DaemonAddress located = address;
  if (address.tcp) {
    const absl::StatusOr<cluster::Address> ip =
        *cluster::AddressSearch({*address.tcp}).Await(absl::InfiniteDuration());
    if (!ip.ok()) return nullptr;
    located.tcp = *ip;
    located.grpc_target = ip->ToGrpcTarget();
  }
  DaemonAddress::Connection connection = located.Connect();
  if (connection.channel == nullptr) return nullptr;
  return std::make_unique<RemoteChannel>(address, std::move(connection));
}

}  // namespace muster::client
