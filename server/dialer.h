// Calls one method of another daemon again and again, for as long as it takes:
// when to try next, and what the last failure means.
//
// Only the event loop's thread may call it.

#ifndef MUSTER_SERVER_DIALER_H_
#define MUSTER_SERVER_DIALER_H_

#include <future>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "cluster/address.h"
#include "cluster/credentials.h"
#include "server/event_loop.h"
#include "server/stream.h"

namespace muster::server {

class Dialer {
 public:
  struct Target {
    cluster::Address address;
    std::string method;
    // For the log, which says nothing of a target that has no name.
    std::string name;
    // Whether to find out what is wrong with TLS, which takes a thread.
    bool probes = false;
  };

  // `credentials` must outlive it.
  Dialer(EventLoop& loop, const cluster::Credentials& credentials,
         Target target);

  // Whether it is time to Dial or, if a dial is under way, to give that up.
  bool due() const { return loop_.now() >= next_attempt_; }
  Stream Dial();

  void OnAnswered();
  // Of a stream that had been answered.
  void OnLost();
  // Returns the other side's reason, if it refused, as printable text.
  std::string OnFailed(const absl::Status& error);

 private:
  absl::Status Explain(const absl::Status& error);

  EventLoop& loop_;
  const cluster::Credentials& credentials_;
  const Target target_;

  absl::Time next_attempt_ = absl::InfinitePast();
  absl::Duration backoff_;
  std::string last_complaint_;
  std::future<absl::Status> probe_;
  absl::Status tls_fault_;  // What the last probe found.
};

}  // namespace muster::server

#endif  // MUSTER_SERVER_DIALER_H_
