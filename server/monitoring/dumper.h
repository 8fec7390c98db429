// Decides which of each job's failures on a worker earn a dump, and makes that.
//
// One failure mostly leads to more, as replicas that are told of it exit. The
// dump is to show the first.
//
// Only the event loop's thread may call it.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "muster/v1/status.pb.h"
#include "server/loop/event_loop.h"
#include "server/monitoring/dump_file.h"
#include "server/monitoring/stack_requests.h"
#include "server/worker/node.h"

namespace muster::server {

class Dumper final : private Node::Observer {
 public:
  // `describe` gives a job's status. `stack_requests` must not be ticked
  // after it has been destroyed, and the other references must outlive it.
  Dumper(const EventLoop& loop, Node& node, StackRequests& stack_requests,
         std::function<v1::WorkerStatus(const Job&)> describe,
         std::unique_ptr<DumpFile> file);
  ~Dumper() override { node_.RemoveObserver(*this); }

 private:
  struct Failure {
    absl::Status error;
    bool broke = false;
    uint64_t world_key = 0;
    int64_t successes = 0;  // As in FlightRecorder.
    absl::Time time;
  };

  // Of one job.
  struct Dumps {
    std::optional<Failure> last;
    int64_t count = 0;
  };

  void OnJobBegins(Job& job) override;
  void OnJobEnds(Job& job) override {
    job.recorder().SetFailureObserver(nullptr);
  }
  void OnFailure(const Job& job, const std::shared_ptr<Dumps>& dumps,
                 const absl::Status& error, bool broke);
  static bool Replaces(const Failure& failure,
                       const std::optional<Failure>& last);

  const EventLoop& loop_;
  Node& node_;
  StackRequests& stack_requests_;
  const std::function<v1::WorkerStatus(const Job&)> describe_;
  const std::unique_ptr<DumpFile> file_;
};

}  // namespace muster::server
