// A replica's conversation with its daemon. Thread-safe.
//
// Someone has to read the daemon's replies and move the segments that they ask
// for. Whichever thread waits for something takes that job if it is free, so a
// blocking call never changes threads. The session's own thread takes it while
// calls run that nobody waits for, and now and then to answer pulses.

#ifndef MUSTER_CLIENT_SESSION_H_
#define MUSTER_CLIENT_SESSION_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/call.h"
#include "client/channel.h"
#include "client/gpu/gpu_ipc_cache.h"
#include "client/held_calls.h"
#include "client/shared_buffers.h"
#include "cluster/stall_clock.h"
#include "muster/tensor.h"
#include "muster/v1/worker.pb.h"

namespace muster::client {

class Session {
 public:
  // `address` is for messages, and `timeout` for whatever is given none.
  static std::shared_ptr<Session> Create(std::unique_ptr<Channel> channel,
                                         std::string address,
                                         absl::Duration timeout);

  absl::Status Attach(const std::string& device, absl::Duration timeout);
  // Whether any reply has come, and so a daemon took the channel.
  bool heard();
  // Keeps `daemons` until the session closes.
  void Own(std::shared_ptr<void> daemons);

  // The replica's place in its epoch.
  struct Place {
    int rank = 0;
    int size = 0;
    int64_t epoch = 0;
    int64_t committed = 0;
  };
  Place place();
  const std::string& device() const { return device_; }
  std::optional<Gpu> gpu() const;

  std::shared_ptr<Call> Start(CallSpec spec);
  // Returns whether the call is done.
  bool Wait(const Call& call, absl::Duration most);
  void Cancel(const Call& call);
  // `notify` runs once the call is done, perhaps under the lock.
  void WhenDone(Call& call, std::function<void()> notify);

  // As the methods of Group.
  absl::StatusOr<Tensor> Empty(const Shape& shape, DType dtype);
  absl::Status Reform(int min_size, std::optional<absl::Duration> timeout);
  absl::StatusOr<int> CountJoiners();
  void Close();

  // A null `subgroup` stands for the group that connected.
  void Abort(const Subgroup* subgroup, absl::string_view reason);
  // `open` lacks only its id and its timeout.
  absl::StatusOr<std::shared_ptr<const Subgroup>> Open(
      const Subgroup* parent, v1::OpenGroup open,
      std::optional<absl::Duration> timeout);
  void Close(const Subgroup& subgroup, bool failed = false);
  // How many calls have failed for the loss of a peer or of the daemon.
  int64_t losses() const { return losses_; }

  // An error in a forked child, where no other method touches anything.
  absl::Status CheckProcess() const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  Session(std::unique_ptr<Channel> channel, std::string address,
          absl::Duration timeout);
  ~Session();

  // These take the lock themselves.
  void Hold(CallSpec spec, const std::shared_ptr<Call>& call);
  void Submit(CallSpec spec, const std::shared_ptr<Call>& call);
  void ReportOverdue(Claim::Order order);

  // Each of these needs the lock, and those that take it release it to wait.
  bool Await(Lock& lock, absl::FunctionRef<bool()> condition,
             absl::Duration most = absl::InfiniteDuration());
  // The same, but an Interruption ends the wait too, and `interrupted` says so.
  bool Await(Lock& lock, absl::FunctionRef<bool()> condition,
             absl::Duration most, bool& interrupted);
  void Drive(Lock& lock, absl::FunctionRef<bool()> condition, absl::Time limit);
  void ReadReplies();
  absl::Status Join(Lock& lock, v1::Request& request);
  // Waits for the Shared that answers a request, and returns its handle.
  absl::StatusOr<std::string> AwaitShared(Lock& lock, uint64_t id);
  void SendOnHost(Call& call, v1::Request& request);
  void Send(v1::Request& request, absl::Span<const std::byte> data = {});
  void SendAbort(const Subgroup* subgroup, absl::string_view reason);
  // Why the group can take no more calls, if it cannot.
  absl::Status ErrorOf(const Subgroup* subgroup) const;
  // Stops counting the call as held, and returns why it cannot be sent, if so.
  absl::Status Admit(const Call& call);
  void Handle(v1::Reply& reply);
  void OnJoined(const v1::Joined& joined);
  void OnOpened(const v1::GroupOpened& opened);
  void OnPlanned(const v1::Planned& planned);
  void OnPull(const v1::Pull& pull);
  void OnOutput(const v1::Output& output, const std::string& data);
  void OnDone(const v1::Done& done, const std::string& data);
  Call* FindLive(uint64_t id) const;
  absl::Span<std::byte> StagingFrom(int64_t offset) const;
  void GiveUp(Call& call, const absl::Status& error);
  // The first is for a call that the daemon has had, and the second for any.
  void Finish(Call& call, const absl::Status& status);
  void End(Call& call, const absl::Status& status);
  void ReleaseUnusedBuffers();
  void LoseDaemon(absl::string_view how);

  void RunBackground();

  // In gpu/session_gpu.cc. These need the lock.
  void FindGpu();
  bool SharesGpu(Lock& lock);
  absl::StatusOr<std::shared_ptr<const GpuIpcCache::DaemonBuffer>> Borrow(
      Lock& lock, int64_t bytes);
  void DropIdleStaging(Lock& lock);
  // These take it themselves. Route gives a call with tensors on a GPU its way
  // to the daemon, and Stage readies one that goes there directly.
  absl::StatusOr<Tensor> EmptyOnGpu(const Shape& shape, DType dtype,
                                    int64_t bytes);
  absl::Status Route(CallSpec& spec, Call& call);
  absl::Status Stage(Call& call);

  const uint64_t generation_;
  const std::string address_;
  const absl::Duration timeout_;
  // Constant once attached. The link is null unless the device is a GPU that
  // this process can see.
  std::string device_;
  std::unique_ptr<GpuIpcCache> gpu_link_;
  std::atomic<int64_t> losses_ = 0;

  std::mutex mutex_;  // Guards all below.
  std::condition_variable changed_;
  std::condition_variable background_wake_;
  // Null once the session has ended. Only the driving thread may end it.
  std::unique_ptr<Channel> channel_;
  absl::Status error_;
  // Whether the daemon was given up while it may yet run.
  bool frozen_ = false;
  bool driving_ = false;
  std::optional<absl::Time> closing_by_;

  v1::Joined joined_;
  Place place_;
  absl::Status join_result_;
  bool joining_ = false;
  // The daemon answers a request even if the wait for it was interrupted.
  int joins_unanswered_ = 0;
  std::optional<uint64_t> join_interrupted_at_;  // As ids_ was then.

  uint64_t ids_ = 0;
  absl::flat_hash_map<uint64_t, std::shared_ptr<Call>> calls_;
  // The calls that wait for their turn at a buffer: those of this epoch, and
  // those that a Reform has left behind.
  absl::flat_hash_set<const Call*> unsent_;
  absl::flat_hash_set<const Call*> outdated_;
  // The errors with which calls ahead of those found their groups broken.
  absl::flat_hash_map<Claim::Order, absl::Status> breakages_;
  int64_t eager_bytes_ = 0;
  SharedBuffers buffers_;
  absl::flat_hash_map<uint64_t, absl::StatusOr<std::string>> share_results_;
  // Whether CUDA IPC works, once that is known.
  std::optional<bool> shares_gpu_;
  int64_t counts_asked_ = 0;
  int64_t counts_answered_ = 0;
  int joiners_ = 0;

  cluster::StallClock clock_;
  std::optional<absl::Duration> heard_;  // On the stall clock.
  absl::Duration silence_limit_ = absl::Seconds(5);
  v1::Reply reply_;

  std::shared_ptr<void> daemons_;
  std::thread background_;
  HeldCalls held_;  // Last, as its thread uses the others.
};

}  // namespace muster::client

#endif  // MUSTER_CLIENT_SESSION_H_
