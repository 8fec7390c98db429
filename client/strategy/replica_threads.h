// A strategy's replica threads, and what happens when one of them fails.
//
// A replica that fails closes its work group, and does not abort it. So the
// calls that it has finished still end everywhere, so no variable is left half
// updated, and all later ones fail at once. Every Run ends with a barrier, so
// all replicas come to fail it. They then meet on the control group, learn the
// cause, and make a new work group.
//
// A Strategy owns it, and its Variables and Iterators keep it alive. It is
// thread-safe, and refuses a second thread that would lead at the same time.

#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/strategy/attachment.h"
#include "client/strategy/failure_exchange.h"
#include "collectives/base/mutex.h"
#include "muster/replica_context.h"

namespace muster::client {

// Calls the user's code, and makes an error of whatever it throws.
absl::Status CatchExceptions(absl::FunctionRef<absl::Status()> code);

class ReplicaThreads {
 public:
  using Function = absl::FunctionRef<absl::Status(ReplicaContext&)>;

  explicit ReplicaThreads(Attachment attachment);
  ~ReplicaThreads() { Close(); }

  // Ends the threads and leaves the cluster. Later calls fail.
  void Close();

  const Placement& placement() const { return placement_; }
  int local_size() const { return static_cast<int>(placement_.ranks.size()); }
  bool Owns(const ReplicaContext& replica) const {
    return &replica.threads_ == this;
  }

  // Whether this thread is in any DeviceScope.
  static bool InDeviceScope() { return DeviceScope::Innermost() != nullptr; }
  absl::StatusOr<std::string> CanonicalDevice(absl::string_view device) const;

  // These two need cross-replica context. Call is for a function that makes
  // collective calls and returns their error. All replicas get that alike, so
  // it needs no barrier, and inside a merge function it ends no Run.
  absl::Status Run(Function function, CallSite site) {
    return Lead(function, site);
  }
  absl::Status Call(Function function) { return Lead(function, std::nullopt); }

  // These two need the replica's own thread.
  absl::Status Merge(ReplicaContext& replica,
                     const internal::MergeRequest& request);
  // Notes that it has made an update that all replicas must make.
  void CountUpdate(const ReplicaContext& replica) {
    ++members_[replica.local_rank()].updates;
  }

  // The variables that have been created.
  int64_t variables() const { return variables_; }
  void CountVariable() { ++variables_; }

 private:
  // One task that all members do, on the leading thread's stack.
  struct Round {
    absl::FunctionRef<void(ReplicaContext&)> task;
    int finished = 0;
    int merging = 0;
  };

  struct Merger {
    const internal::MergeRequest& request;
    std::optional<absl::Status> verdict;
  };

  struct Member {
    std::unique_ptr<ReplicaContext> context;
    int64_t updates = 0;
    std::thread thread;
    // The lock guards these three.
    Round* next = nullptr;
    Round* round = nullptr;  // The innermost that it is in.
    Merger* merger = nullptr;
  };

  absl::Status Lead(Function function, std::optional<CallSite> run);
  absl::Status Recover();
  // Has every member do `task`, and meanwhile runs their merge functions.
  void Dispatch(absl::FunctionRef<void(ReplicaContext&)> task);
  // A member's group is replaced under the lock.
  void AbortAll() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status RunMerge(const std::vector<Merger*>& mergers) const;
  // Does the member's tasks until `done`. One that waits in a merge call does
  // those of nested Runs.
  void Serve(Member& member, absl::FunctionRef<bool()> done)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Placement placement_;
  const uint64_t generation_;
  std::atomic<int64_t> variables_ = 0;

  // The leading thread holds it, and it guards these four.
  std::recursive_mutex lead_;
  std::optional<Attachment> attachment_;
  int depth_ = 0;
  int64_t steps_ = 0;  // Calls of Run and Call, nested ones apart.
  absl::Status broken_;

  Mutex mutex_;
  CondVar changed_;
  Failure failure_ ABSL_GUARDED_BY(mutex_);  // The first of the outermost Run.
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<Member> members_;
};

}  // namespace muster::client
