// A cluster of real daemons that one test owns, and ways to drive its replicas.
//
// A daemon that ends in any way but the one that the test chose fails the test.
// That covers sanitizer reports, which all end their process. Only the test's
// own thread may use a Testbed's non-const methods.

#pragma once

#include <cstdint>
#include <deque>
#include <future>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/launch/daemons.h"
#include "cluster/spec/spec.h"
#include "gtest/gtest.h"
#include "muster/group.h"
#include "muster/strategy.h"
#include "tests/support/replica.h"
#include "tests/support/sum.h"
#include "tests/support/waiting.h"

#define EXPECT_OK(status) EXPECT_EQ(status, absl::OkStatus())
#define ASSERT_OK(status) ASSERT_EQ(status, absl::OkStatus())

namespace muster::v1 {
class WorkerStatus;
}  // namespace muster::v1

namespace muster::test {

using Code = absl::StatusCode;
using Groups = std::vector<Group>;

inline constexpr int kResolver = client::Daemons::kResolver;
// A heartbeat timeout for tests that wait it out.
inline constexpr absl::Duration kHeartbeat = absl::Seconds(kSanitized ? 2 : 1);

// With this, every tensor takes the pipelined path, in many segments.
inline constexpr cluster::Tuning kTinySegments = {.segment_bytes = 64,
                                                  .inline_bytes = 0};

// How replicas reach their daemons. In a mix, the odd ranks use gRPC.
enum class Transport : uint8_t { kMixed, kSharedMemory, kGrpc };

struct TestbedOptions {
  // Of each worker.
  std::vector<int> devices;
  Transport transport = Transport::kMixed;
  bool separate_resolver = false;
  std::optional<absl::Duration> heartbeat_timeout;
  cluster::Tuning tuning;
  // Of workers that come before those of `devices`.
  std::vector<cluster::Devices> named_devices;
};

class Testbed {
 public:
  explicit Testbed(const TestbedOptions& options);
  ~Testbed() { Stop(); }

  int size() const { return daemons_->size(); }
  pid_t pid(int worker) const { return daemons_->pid(worker); }
  ConnectOptions OptionsFor(int rank) const;
  // For any free device of the worker.
  ConnectOptions At(int worker, ConnectOptions options) const;

  // Connects, in this process, every replica that is not `elsewhere`.
  Groups Connect(const std::set<int>& elsewhere = {}) const;

  // Runs `each` once for each worker, on threads that stand for processes, with
  // a multi-worker strategy that holds all of that worker's devices.
  void OnEachWorker(absl::FunctionRef<void(Strategy&)> each,
                    std::optional<absl::Duration> timeout = kPatience) const;

  // These three return once the daemon has ended or, for Restart, listens
  // again.
  void Kill(int worker);
  void Terminate(int worker);
  void Restart(int worker);
  // Waits for a daemon to end by itself, as DescribeEnding puts it.
  void ExpectEnding(int worker, const std::string& ending);
  // Thaws and terminates every daemon that is left.
  void Stop();

  // Waits until `worker` knows that `rank` waits in a call.
  void AwaitCall(int rank, int worker) const;
  void AwaitCall(int rank) const { AwaitCall(rank, daemons_->WorkerOf(rank)); }
  // Waits until `count` replicas of `worker` wait in Connect or Reform.
  void AwaitJoining(int worker, int count) const;
  // Until the worker knows that its group is broken, or that it has none.
  void AwaitBreak(int worker) const;
  void AwaitUnlinked(int worker, int peer) const;
  v1::WorkerStatus StatusOf(int worker) const;

  // From each worker to the others, while `work` runs.
  std::vector<int64_t> TensorBytesSentBy(absl::FunctionRef<void()> work) const;

 private:
  Transport transport_;
  std::unique_ptr<client::Daemons> daemons_;
  std::set<int> running_;
};

// A running group, one of whose replicas is a process of its own.
struct Job {
  Job(const TestbedOptions& options, int rank);

  // Expects all replicas to complete a Sum together.
  void ExpectWorking();

  Testbed testbed;
  std::optional<Replica> replica;
  // The others.
  Groups groups;
};

using Joining = std::future<absl::StatusOr<Group>>;

// These two connect on threads of their own.
Joining Join(const ConnectOptions& options);
Groups JoinAll(const std::vector<ConnectOptions>& replicas);

// Runs `each` for every group at once, on threads of their own.
void OnEach(Groups& groups, absl::FunctionRef<void(Group&)> each);

// Starts a Sum on each group.
std::deque<Sum> StartSums(Groups& groups, int64_t count,
                          const CallOptions& options = {},
                          Memory memory = Memory::kPlain);

// Expects a small and a medium Sum to succeed among `groups` alone.
void ExpectWorking(Groups& groups);

// Whether `status` has this code and these ranks at fault, and says all
// `texts`.
testing::AssertionResult Failed(const absl::Status& status, Code code,
                                const std::vector<int>& ranks,
                                const std::vector<std::string>& texts = {});

}  // namespace muster::test
