// Calls one method of another daemon again and again, for as long as it takes:
// at which address and when to try next, and what the last failure means.
//
// Only the event loop's thread may call it.

#pragma once

#include <functional>
#include <future>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cluster/host/address_search.h"
#include "cluster/security/credentials.h"
#include "cluster/spec/address.h"
#include "server/loop/event_loop.h"
#include "server/transport/stream.h"

namespace muster::server {

class Dialer {
 public:
  struct Target {
    // Where the daemon may be, best first.
    std::vector<cluster::Address> candidates;
    std::string method;
    // For the log, which says nothing of a target that has no name.
    std::string name;
    bool carries_tensors = false;
    // Whether a fault in credentials is this dialer's to find and to log. One
    // fault fails all of a daemon's dialers.
    std::function<bool()> explains_credentials = [] { return true; };
  };

  // `credentials` must outlive it.
  Dialer(EventLoop& loop, const cluster::Credentials& credentials,
         Target target);

  // For the dials from now on.
  void SetCandidates(std::vector<cluster::Address> candidates) {
    target_.candidates = std::move(candidates);
  }

  // Of another daemon, which is dialled at once.
  void Retarget(std::vector<cluster::Address> candidates);
  // The daemon is known to be back. What has failed so far delays nothing.
  void Hurry();

  // Whether it is time to Dial or, if a dial is under way, to give that up.
  bool due() const { return loop_.now() >= next_attempt_; }
  // The stream is empty while the address is being looked for; call it again.
  // An error is for OnFailed.
  absl::StatusOr<Stream> Dial();
  // The IP address of the stream that Dial has returned, while that lasts.
  const cluster::Address& dialled() const { return dialled_; }

  void OnAnswered();
  // Gives the dial that is under way its whole time again.
  void WaitOn();
  // Of a stream that had been answered.
  void OnLost();
  // Returns the other side's reason, if it refused, as printable text.
  std::string OnFailed(const absl::Status& error);

 private:
  // Both give nothing until it is known.
  std::optional<absl::StatusOr<cluster::Address>> TakeFound();
  std::optional<absl::Status> Explain(const absl::Status& error);
  void Complain(const std::string& reason, bool refused);

  EventLoop& loop_;
  const cluster::Credentials& credentials_;
  Target target_;

  std::optional<cluster::AddressSearch> search_;
  absl::Time search_began_;
  // One that Hurry did not wait for. It counts if it finds an address first.
  std::optional<cluster::AddressSearch> overtaken_search_;
  cluster::Address dialled_;  // It has no host unless it is worth another try.
  // Where another daemon answered, or nobody did. The latest comes last.
  std::vector<cluster::Address> last_resorts_;

  absl::Time next_attempt_ = absl::InfinitePast();
  absl::Duration backoff_;
  std::string last_complaint_;
  std::future<absl::Status> probe_;
  std::optional<absl::Status> tls_fault_;  // What the last probe found.
};

// The error for a dial that is given up.
absl::Status NoAnswer();

}  // namespace muster::server
