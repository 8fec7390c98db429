// A bidirectional gRPC stream of raw messages, dialled or accepted, that always
// has a read posted. Its writes borrow their data until gRPC has sent it.
//
// Whoever holds the Stream owns it, and dropping it cancels the call. Only the
// event loop's thread may call it.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "cluster/spec/address.h"
#include "collectives/base/bytes.h"
#include "server/codec/wire_message.h"
#include "server/loop/event_loop.h"

namespace grpc {
class ByteBuffer;
class ServerContext;
class ServerContextBase;
template <class W, class R>
class ServerAsyncReaderWriter;
}  // namespace grpc

namespace muster::cluster {
struct Credentials;
}  // namespace muster::cluster

namespace muster::server {

// The largest message that a daemon takes.
inline constexpr int kMaxMessageBytes = 64 << 20;

// The IP address in gRPC's name for a peer, or nothing if that holds none.
std::string HostOfPeer(absl::string_view peer);

class Stream {
 public:
  // A callback may drop the stream, or give it another handler.
  class Handler {
   public:
    virtual void OnMessage(const collectives::Bytes& message) = 0;
    // Of an accepted stream: the other side will send no more.
    virtual void OnEndOfMessages() { OnClosed(absl::OkStatus()); }
    // The call is over, and nothing more can be sent.
    virtual void OnClosed(const absl::Status& status) = 0;

   protected:
    ~Handler() = default;
  };

  using RawServerStream =
      grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;
  // Asks gRPC for the next call of one method, under the given tag.
  using Requester =
      std::function<void(grpc::ServerContext*, RawServerStream*, void* tag)>;
  using Acceptor = std::function<void(Stream)>;

  // Calls `method` at an IP address, on a connection of its own, unless the
  // credentials forbid it.
  static Stream Dial(EventLoop& loop, const cluster::Address& address,
                     const std::string& method,
                     const cluster::Credentials& credentials,
                     bool carries_tensors);
  // Hands each call to `acceptor`, until the server shuts down.
  static void Serve(Requester requester, Acceptor acceptor);

  Stream() = default;
  Stream(Stream&&) noexcept = default;
  Stream& operator=(Stream&& other) noexcept;
  ~Stream();

  explicit operator bool() const { return rpc_ != nullptr; }
  // Until it has, none of its messages can have reached the other side.
  bool has_begun() const;

  void SetHandler(Handler& handler);
  // It hears of each message before any handler, for as long as the call lasts.
  void SetObserver(std::function<void()> on_message);
  void Write(WireMessage message);
  // The memory of the messages that gRPC has yet to take.
  int64_t backlog() const;
  // Ends an accepted stream after what has been written, and lets go of it.
  void Finish(const absl::Status& status);

  // Of an accepted stream.
  grpc::ServerContextBase& context() const;
  std::string peer_host() const;
  int peer_port() const;

 private:
  class Rpc;
  class AcceptedRpc;
  class DialledRpc;

  explicit Stream(std::shared_ptr<Rpc> call) : rpc_(std::move(call)) {}

  std::shared_ptr<Rpc> rpc_;
};

}  // namespace muster::server
