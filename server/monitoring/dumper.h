// Decides which of a worker's failures earn a dump, and makes that.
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
#include "server/worker/worker.h"

namespace muster::server {

class Dumper {
 public:
  // `describe` gives the worker's status. `stack_requests` must not be ticked
  // after it has been destroyed, and the other references must outlive it.
  Dumper(const EventLoop& loop, Worker& worker, StackRequests& stack_requests,
         std::function<v1::WorkerStatus()> describe,
         std::unique_ptr<DumpFile> file);
  ~Dumper() { worker_.recorder().SetFailureObserver(nullptr); }

 private:
  struct Failure {
    absl::Status error;
    bool broke = false;
    uint64_t world_key = 0;
    int64_t successes = 0;  // As in FlightRecorder.
    absl::Time time;
  };

  void OnFailure(const absl::Status& error, bool broke);
  bool Replaces(const Failure& failure) const;

  const EventLoop& loop_;
  Worker& worker_;
  StackRequests& stack_requests_;
  const std::function<v1::WorkerStatus()> describe_;
  const std::unique_ptr<DumpFile> file_;
  std::optional<Failure> last_;  // That of the last dump.
  int64_t dumps_ = 0;
};

}  // namespace muster::server
