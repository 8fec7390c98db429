#include "server/transport/stream.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/channel_arguments.h>

#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "cluster/security/certificate.h"
#include "cluster/security/credentials.h"
#include "server/transport/transport_settings.h"

namespace muster::server {
namespace {

using collectives::Bytes;

// Below this, copying data costs less than lending it.
constexpr int64_t kLeastLentBytes = 2048;

int64_t FootprintOf(const WireMessage& message) {
  return message.size() + static_cast<int64_t>(sizeof(WireMessage));
}

grpc::ByteBuffer ToByteBuffer(WireMessage message) {
  const bool lend = message.data.size() >= kLeastLentBytes;
  if (!lend) {
    for (const Bytes::Piece piece : message.data.pieces()) {
      message.head.append(reinterpret_cast<const char*>(piece.data()),
                          piece.size());
    }
  }
  absl::InlinedVector<grpc::Slice, 2> slices;
  slices.emplace_back(message.head);
  if (lend) {
    // A write completes before its bytes reach the socket, so only this
    // callback, on whichever thread, says that gRPC is done with them.
    using Owner = std::shared_ptr<const void>;
    for (const Bytes::Piece piece : message.data.pieces()) {
      slices.emplace_back(
          const_cast<std::byte*>(piece.data()), piece.size(),
          [](void* owner) { delete static_cast<Owner*>(owner); },
          new Owner(message.data.owner()));
    }
  }
  return {slices.data(), slices.size()};
}

std::shared_ptr<grpc::Channel> CreateChannel(
    const std::string& target, const cluster::Credentials& credentials,
    grpc::ChannelArguments arguments) {
  const std::optional<cluster::Tls>& tls = credentials.tls;
  if (tls) arguments.SetSslTargetNameOverride(cluster::kCertifiedName);
  return grpc::CreateCustomChannel(
      target,
      tls ? grpc::SslCredentials({tls->authorities, tls->key, tls->certificate})
          : grpc::InsecureChannelCredentials(),
      arguments);
}

Bytes FromByteBuffer(grpc::ByteBuffer& buffer) {
  auto slices = std::make_shared<std::vector<grpc::Slice>>();
  Bytes bytes({}, slices);
  if (buffer.Dump(slices.get()).ok()) {
    for (const grpc::Slice& slice : *slices) {
      bytes.Append(
          {reinterpret_cast<const std::byte*>(slice.begin()), slice.size()});
    }
  }
  buffer.Clear();
  return bytes;
}

}  // namespace

// The call outlives its Stream for as long as gRPC has operations of it.
class Stream::Rpc : public std::enable_shared_from_this<Rpc> {
 public:
  virtual ~Rpc() = default;

  void Write(WireMessage message) {
    if (!writable_) return;
    backlog_ += FootprintOf(message);
    queue_.push_back(std::move(message));
    Pump();
  }

  void Finish(const absl::Status& status) {
    handler_ = nullptr;
    final_status_.emplace(static_cast<grpc::StatusCode>(status.code()),
                          std::string(status.message()));
    Pump();
  }

  void Abandon() {
    handler_ = nullptr;
    StopWriting();
    Cancel();
  }

  void set_handler(Handler& handler) { handler_ = &handler; }
  void set_observer(std::function<void()> observer) {
    observer_ = std::move(observer);
  }
  int64_t backlog() const { return backlog_; }
  bool has_begun() const { return begun_; }

 protected:
  // One kind of operation, of which at most one is under way.
  class PendingOp final : public EventLoop::Operation {
   public:
    explicit PendingOp(std::function<void(bool)> then)
        : then_(std::move(then)) {}

    void* tag() { return static_cast<EventLoop::Operation*>(this); }
    void* Start(Rpc& call) {
      rpc_ = call.shared_from_this();
      return tag();
    }
    bool busy() const { return rpc_ != nullptr; }

    void Complete(bool ok) override {
      const std::shared_ptr<Rpc> alive = std::move(rpc_);
      then_(ok);
    }

   private:
    std::function<void(bool)> then_;
    std::shared_ptr<Rpc> rpc_;
  };

  void Begin() {
    begun_ = true;
    // gRPC would decompress even the message of a caller who has been refused.
    if (writable_ && !final_status_) StartRead(&incoming_, read_.Start(*this));
    Pump();
  }

  void StopWriting() {
    writable_ = false;
    queue_.clear();
    backlog_ = 0;
  }

  void Close(const absl::Status& status) {
    StopWriting();
    if (handler_ != nullptr) std::exchange(handler_, nullptr)->OnClosed(status);
  }

  Handler* handler() const { return handler_; }

 private:
  virtual void StartRead(grpc::ByteBuffer* buffer, void* tag) = 0;
  virtual void StartWrite(const grpc::ByteBuffer& buffer,
                          grpc::WriteOptions options, void* tag) = 0;
  virtual void StartFinish(const grpc::Status& /*status*/) {}
  virtual void OnEndOfReads() = 0;
  virtual void Cancel() = 0;

  void OnRead(bool ok) {
    if (!ok) return OnEndOfReads();
    if (observer_) observer_();
    const Bytes message = FromByteBuffer(incoming_);
    if (handler_ != nullptr) handler_->OnMessage(message);
    // Only now, since what the handler wrote is more urgent.
    if (writable_) {
      StartRead(&incoming_, read_.Start(*this));
    } else {
      OnEndOfReads();
    }
  }

  void Pump() {
    if (!begun_ || !writable_ || write_.busy()) return;
    if (queue_.empty()) {
      if (!final_status_) return;
      writable_ = false;
      StartFinish(*final_status_);
      return;
    }
    WireMessage message = std::move(queue_.front());
    queue_.pop_front();
    backlog_ -= FootprintOf(message);
    grpc::WriteOptions options;
    // Small messages with another behind them share a system call.
    if (!queue_.empty() && message.size() < kLeastLentBytes) {
      options.set_buffer_hint();
    }
    StartWrite(ToByteBuffer(std::move(message)), options, write_.Start(*this));
  }

  Handler* handler_ = nullptr;
  std::function<void()> observer_;
  bool begun_ = false;
  bool writable_ = true;
  std::deque<WireMessage> queue_;
  int64_t backlog_ = 0;
  std::optional<grpc::Status> final_status_;
  grpc::ByteBuffer incoming_;
  PendingOp read_{[this](bool ok) { OnRead(ok); }};
  // After a failed write, the end of the call is reported by other means.
  PendingOp write_{[this](bool ok) { ok ? Pump() : StopWriting(); }};
};

class Stream::AcceptedRpc final : public Rpc {
 public:
  static void Await(Requester requester, Acceptor acceptor) {
    const auto call = std::make_shared<AcceptedRpc>();
    call->requester_ = std::move(requester);
    call->acceptor_ = std::move(acceptor);
    call->context_.AsyncNotifyWhenDone(call->done_.tag());
    call->requester_(&call->context_, &call->stream_,
                     call->accept_.Start(*call));
  }

  grpc::ServerContext& context() { return context_; }

 private:
  void OnAccepted(bool ok) {
    if (!ok) return;
    done_.Start(*this);  // gRPC returns that tag only for a call that began.
    Await(requester_, acceptor_);
    acceptor_(Stream(shared_from_this()));
    Begin();
  }

  void StartRead(grpc::ByteBuffer* buffer, void* tag) override {
    stream_.Read(buffer, tag);
  }
  void StartWrite(const grpc::ByteBuffer& buffer, grpc::WriteOptions options,
                  void* tag) override {
    stream_.Write(buffer, options, tag);
  }
  void StartFinish(const grpc::Status& status) override {
    stream_.Finish(status, finish_.Start(*this));
  }
  void OnEndOfReads() override {
    reading_ = false;
    if (handler() != nullptr && done_.busy()) handler()->OnEndOfMessages();
    CloseOnceRead();
  }
  void Cancel() override { context_.TryCancel(); }

  // A message that was read before the call ended is delivered before its end.
  void CloseOnceRead() {
    if (!reading_ && !done_.busy()) {
      Close(absl::CancelledError("The other side has gone."));
    }
  }

  Requester requester_;
  Acceptor acceptor_;
  grpc::ServerContext context_;
  RawServerStream stream_{&context_};
  bool reading_ = true;
  PendingOp accept_{[this](bool ok) { OnAccepted(ok); }};
  PendingOp done_{[this](bool /*ok*/) { CloseOnceRead(); }};
  PendingOp finish_{[](bool /*ok*/) {}};
};

class Stream::DialledRpc final : public Rpc {
 public:
  void Dial(EventLoop& loop, const cluster::Address& address,
            const std::string& method, const cluster::Credentials& credentials,
            bool carries_tensors) {
    if (absl::Status status = credentials.CheckListener(address);
        !status.ok()) {
      return loop.Post(
          [alive = shared_from_this(), this, status] { Close(status); });
    }
    grpc::ChannelArguments arguments;
    for (const auto& [key, value] : kTransportSettings) {
      // Or a ping and a timer would follow most heartbeats.
      const bool is_off = !carries_tensors &&
                          key == absl::string_view(GRPC_ARG_HTTP2_BDP_PROBE);
      arguments.SetInt(key, is_off ? 0 : value);
    }
    // A fresh channel has its own connection, and remembers no failed attempt.
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
    grpc::GenericStub stub(
        CreateChannel(address.ToGrpcTarget(), credentials, arguments));
    if (!credentials.token.empty()) {
      context_.AddMetadata(
          cluster::kTokenHeader,
          absl::StrCat(cluster::kTokenPrefix, credentials.token));
    }
    stream_ = stub.PrepareCall(&context_, method, &loop.queue());
    stream_->StartCall(start_.Start(*this));
  }

 private:
  void StartRead(grpc::ByteBuffer* buffer, void* tag) override {
    stream_->Read(buffer, tag);
  }
  void StartWrite(const grpc::ByteBuffer& buffer, grpc::WriteOptions options,
                  void* tag) override {
    stream_->Write(buffer, options, tag);
  }
  void OnEndOfReads() override {
    StopWriting();
    if (handler() == nullptr) return;
    stream_->Finish(&status_, finish_.Start(*this));
  }
  void Cancel() override { context_.TryCancel(); }

  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  grpc::Status status_;
  PendingOp start_{[this](bool ok) {
    ok&& handler() != nullptr ? Begin() : OnEndOfReads();
  }};
  PendingOp finish_{[this](bool /*ok*/) {
    Close({static_cast<absl::StatusCode>(status_.error_code()),
           status_.error_message()});
  }};
};

// "ipv4:10.0.0.1:7070", or "ipv6:[::1]:7070" with its brackets perhaps escaped.
std::string HostOfPeer(absl::string_view peer) {
  if (!absl::ConsumePrefix(&peer, "ipv4:") &&
      !absl::ConsumePrefix(&peer, "ipv6:"))
    return "";
  return absl::StrReplaceAll(peer.substr(0, peer.rfind(':')),
                             {{"[", ""}, {"]", ""}, {"%5B", ""}, {"%5D", ""}});
}

Stream Stream::Dial(EventLoop& loop, const cluster::Address& address,
                    const std::string& method,
                    const cluster::Credentials& credentials,
                    bool carries_tensors) {
  auto call = std::make_shared<DialledRpc>();
  call->Dial(loop, address, method, credentials, carries_tensors);
  return Stream(std::move(call));
}

void Stream::Serve(Requester requester, Acceptor acceptor) {
  AcceptedRpc::Await(std::move(requester), std::move(acceptor));
}

Stream& Stream::operator=(Stream&& other) noexcept {
  const Stream old(std::exchange(rpc_, std::move(other.rpc_)));
  return *this;
}

Stream::~Stream() {
  if (rpc_ != nullptr) rpc_->Abandon();
}

bool Stream::has_begun() const { return rpc_->has_begun(); }

void Stream::SetHandler(Handler& handler) { rpc_->set_handler(handler); }

void Stream::SetObserver(std::function<void()> on_message) {
  rpc_->set_observer(std::move(on_message));
}

void Stream::Write(WireMessage message) { rpc_->Write(std::move(message)); }

int64_t Stream::backlog() const { return rpc_->backlog(); }

void Stream::Finish(const absl::Status& status) {
  std::exchange(rpc_, nullptr)->Finish(status);
}

grpc::ServerContextBase& Stream::context() const {
  return static_cast<AcceptedRpc&>(*rpc_).context();
}

std::string Stream::peer_host() const { return HostOfPeer(context().peer()); }

int Stream::peer_port() const {
  const std::string peer = context().peer();
  int port = 0;
  return absl::SimpleAtoi(peer.substr(peer.rfind(':') + 1), &port) ? port : 0;
}

}  // namespace muster::server
