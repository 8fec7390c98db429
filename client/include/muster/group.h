// One replica's place in a group, and the collectives that it can call.
//
//   absl::StatusOr<muster::Group> group = muster::Group::Connect();
//   std::vector<float> shard = ...;
//   absl::StatusOr<muster::Tensor> all = group->AllGather(shard);
//
// Every replica must make the same calls in the same order, keyed calls apart.
// Each call starts with a roll call, so that a disagreement or one replica's
// bad argument gives all of them the same error and leaves their outputs
// untouched. muster/error.h lists the codes. Inputs are never written unless
// they are also the output, and once a call has ended, however it did, nothing
// touches either.
//
// A Group is thread-safe. It belongs to the process that connected: in a forked
// child its calls return FAILED_PRECONDITION.

#ifndef MUSTER_GROUP_H_
#define MUSTER_GROUP_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "muster/dtype.h"    // IWYU pragma: export
#include "muster/error.h"    // IWYU pragma: export
#include "muster/future.h"   // IWYU pragma: export
#include "muster/options.h"  // IWYU pragma: export
#include "muster/tensor.h"   // IWYU pragma: export

namespace muster {

namespace client {
struct CallSpec;
}  // namespace client

class Group {
 public:
  // Takes a device, and waits until every configured replica has. If the group
  // is already running, waits until its members call Reform.
  //
  // Returns UNAVAILABLE if no daemon answers for 10 s, ALREADY_EXISTS if the
  // device is taken, and DEADLINE_EXCEEDED naming whoever never came.
  static absl::StatusOr<Group> Connect(const ConnectOptions& options = {});

  Group(Group&&) noexcept = default;
  Group& operator=(Group&& other) noexcept;
  ~Group() { Close(); }

  // These three change at Reform.
  int rank() const;
  int size() const;
  int64_t epoch() const;
  // "/job:worker/replica:0/task:1/device:CPU:0".
  std::string device() const;

  // Joins the replicas' tensors along an axis, in rank order. They may differ
  // in length along it, and in nothing else. A list goes as one call.
  absl::StatusOr<Tensor> AllGather(const TensorView& input,
                                   const GatherOptions& options = {});
  absl::StatusOr<std::vector<Tensor>> AllGather(
      absl::Span<const TensorView> inputs, const GatherOptions& options = {});
  Future<Tensor> AllGatherAsync(const TensorView& input,
                                const GatherOptions& options = {});
  Future<std::vector<Tensor>> AllGatherAsync(
      absl::Span<const TensorView> inputs, const GatherOptions& options = {});

  // Combines the replicas' tensors element by element. The result has their
  // dtype, except that a mean of integers or bool is float64.
  absl::StatusOr<Tensor> AllReduce(const TensorView& input,
                                   const ReduceOptions& options = {});
  absl::StatusOr<std::vector<Tensor>> AllReduce(
      absl::Span<const TensorView> inputs, const ReduceOptions& options = {});
  Future<Tensor> AllReduceAsync(const TensorView& input,
                                const ReduceOptions& options = {});
  Future<std::vector<Tensor>> AllReduceAsync(
      absl::Span<const TensorView> inputs, const ReduceOptions& options = {});

  // Waits until every replica has called it.
  absl::Status Barrier(const CallOptions& options = {});
  AnyFuture BarrierAsync(const CallOptions& options = {});

  // Takes the turn of a call that this replica cannot make, say for want of its
  // input. The call fails on every replica with `reason`, and the group stays
  // in step. Returns that error.
  absl::Status Refuse(const absl::Status& reason,
                      const CallOptions& options = {});

  // A contiguous tensor of zeros in memory shared with the daemon, which then
  // works on it in place. Ordinary memory if the daemon is on another host. It
  // stays valid after the group closes.
  absl::StatusOr<Tensor> Empty(Shape shape, DType dtype);

  // Votes on a step. Returns true if every replica said ok, and false if one
  // did not or the group was already broken. An error means that the group
  // broke after this vote: Reform then tells whether the step was committed.
  absl::StatusOr<bool> Commit(bool ok, const CallOptions& options = {});
  // The number of steps that the group has committed.
  int64_t committed() const;

  // Moves the group, broken or healthy, to its next epoch and renumbers the
  // ranks. Waits for every configured replica or, given min_size, until every
  // live one has called, or for 5 s more once that many have. Replicas that
  // wait in Connect join. Returns committed(), on which all members then agree.
  //
  // After DEADLINE_EXCEEDED the group is broken, and it may be called again.
  absl::StatusOr<int64_t> Reform(const ReformOptions& options = {});
  // How many replicas wait to join at the next Reform, as far as this replica's
  // daemon has heard.
  absl::StatusOr<int> CountJoiners();

  // Breaks the group. Every replica's calls fail with CANCELLED and `reason`.
  void Abort(absl::string_view reason);

  // Leaves the group. That fails only the calls that this replica has not
  // finished, here and on the others. Later calls return FAILED_PRECONDITION.
  void Close();

 private:
  explicit Group(std::shared_ptr<client::Session> session);

  AnyFuture Start(client::CallSpec spec);

  std::shared_ptr<client::Session> session_;
};

}  // namespace muster

#endif  // MUSTER_GROUP_H_
