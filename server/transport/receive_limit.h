// Ends a call over TCP while a message that is too large is still arriving.
//
// gRPC applies its own limit only once it holds the whole message, which may
// have 4 GiB, and shows nothing of a message before that. So this asks the
// kernel how much each connection has received since it last completed one.
//
// Any thread may have a Watch. Only the event loop's may call the rest.

#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <set>

#include "absl/time/time.h"
#include "collectives/base/mutex.h"
#include "server/transport/tcp_connections.h"

struct grpc_call;

namespace muster::server {

class ReceiveLimit {
 private:
  struct Meter;

 public:
  // A daemon has many links, so it looks less often at those that are in use.
  enum class Caller : uint8_t { kClient, kDaemon };

  // Keeps a call under the limit, which must outlive it.
  class Watch {
   public:
    Watch(ReceiveLimit& limit, const TcpConnection& connection, grpc_call* call,
          Caller caller);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

    void OnMessage();

   private:
    ReceiveLimit& limit_;
    const ino_t inode_;
    grpc_call* const call_;
    Meter* meter_ = nullptr;
  };

  explicit ReceiveLimit(int64_t most_bytes) : most_bytes_(most_bytes) {}

  // When OnIdle next has something to do.
  absl::Time due() const { return has_new_call_ ? absl::InfinitePast() : due_; }

  // Each message that gRPC has completed has been reported to its Watch.
  void OnIdle(absl::Time now);

 private:
  // Of one connection, which its calls share.
  struct Meter {
    int socket = -1;
    Caller caller = Caller::kClient;
    std::set<grpc_call*> calls;
    std::atomic<bool> completed = false;  // A message, since the last look.
    bool in_use = false;                  // Whether it ever has.
    // As of the last look: the bytes received in all, those of them that came
    // after the last message, and those that gRPC had yet to read.
    int64_t received = 0;
    int64_t unfinished = 0;
    int64_t unread = 0;
    absl::Time due = absl::InfinitePast();
  };

  // Returns the time until the next look.
  absl::Duration Look(Meter& meter) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndCalls(const Meter& meter) const;

  const int64_t most_bytes_;
  absl::Time due_ = absl::InfiniteFuture();
  std::atomic<bool> has_new_call_ = false;

  Mutex mutex_;
  std::map<ino_t, Meter> meters_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace muster::server
