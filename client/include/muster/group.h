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
// The last argument of a call is for errors; see muster/call_site.h.
//
// A Group is thread-safe. It belongs to the process that connected: in a forked
// child its calls return FAILED_PRECONDITION.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "muster/call_site.h"  // IWYU pragma: export
#include "muster/collective.h"
#include "muster/dtype.h"    // IWYU pragma: export
#include "muster/error.h"    // IWYU pragma: export
#include "muster/future.h"   // IWYU pragma: export
#include "muster/nest.h"     // IWYU pragma: export
#include "muster/options.h"  // IWYU pragma: export
#include "muster/tensor.h"   // IWYU pragma: export

namespace muster {

namespace client {
struct CallSpec;
class ReplicaThreads;
struct Subgroup;
}  // namespace client
namespace python {
class Checker;
}  // namespace python

namespace internal {
struct CallForm {
  collectives::Collective kind;
  bool waits;  // Whether the caller will wait for the call straight away.
  CallSite site;
  RankOrName root = {};  // Or the other rank of a Send or a Recv.
};
}  // namespace internal

class Group {
 public:
  // Takes a device, and waits until all of the job's replicas have. If the job
  // is already running, waits until its members call Reform.
  //
  // Returns UNAVAILABLE if no daemon answers for 10 s, ALREADY_EXISTS if others
  // hold the devices, INVALID_ARGUMENT if the replicas' sizes, ranks or names
  // do not go together, and DEADLINE_EXCEEDED naming whoever never came.
  static absl::StatusOr<Group> Connect(const ConnectOptions& options = {});

  Group(Group&&) noexcept = default;
  Group& operator=(Group&& other) noexcept;
  ~Group() { Close(); }

  // These four change at Reform.
  int rank() const;
  int size() const;
  int64_t epoch() const;
  // The members' names, by rank. A call takes one wherever it takes a rank.
  std::vector<std::string> members() const;
  // Empty for a job without a name.
  std::string job() const;
  // "/job:worker/replica:0/task:1/device:CPU:0".
  std::string device() const;
  // That device as this process numbers it, with the default stream, if it is a
  // GPU that this process can see. Tensors on it reach the daemon without
  // passing through the host. A result is where its input is.
  std::optional<Gpu> gpu() const;

  // The collectives take a tensor or a nest of them; see muster/nest.h. Each
  // has an Async form that returns at once.

  // Joins the replicas' tensors along an axis, in rank order. They may differ
  // in length along it, and in nothing else.
  template <typename T = TensorList>
  absl::StatusOr<ResultOf<T>> AllGather(const T& input,
                                        const GatherOptions& options = {},
                                        CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kAllGather, kWaits, site}, options).Get();
  }
  template <typename T = TensorList>
  Future<ResultOf<T>> AllGatherAsync(const T& input,
                                     const GatherOptions& options = {},
                                     CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kAllGather, !kWaits, site}, options);
  }

  // The same for `root` alone. The others get empty tensors, and ignore `out`.
  template <typename T = TensorList>
  absl::StatusOr<ResultOf<T>> Gather(const T& input, const RankOrName& root,
                                     const GatherOptions& options = {},
                                     CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kGather, kWaits, site, root}, options).Get();
  }
  template <typename T = TensorList>
  Future<ResultOf<T>> GatherAsync(const T& input, const RankOrName& root,
                                  const GatherOptions& options = {},
                                  CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kGather, !kWaits, site, root}, options);
  }

  // Combines the replicas' tensors element by element. The result has their
  // dtype, except that a mean of integers or bool is float64. IndexedSlices can
  // be summed and averaged, and stay sparse.
  template <typename T = TensorList>
  absl::StatusOr<ResultOf<T>> AllReduce(const T& input,
                                        const ReduceOptions& options = {},
                                        CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kAllReduce, kWaits, site}, options).Get();
  }
  template <typename T = TensorList>
  Future<ResultOf<T>> AllReduceAsync(const T& input,
                                     const ReduceOptions& options = {},
                                     CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kAllReduce, !kWaits, site}, options);
  }

  // The same for `root` alone. The others get empty tensors, and ignore `out`.
  template <typename T = TensorList>
  absl::StatusOr<ResultOf<T>> Reduce(const T& input, const RankOrName& root,
                                     const ReduceOptions& options = {},
                                     CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kReduce, kWaits, site, root}, options).Get();
  }
  template <typename T = TensorList>
  Future<ResultOf<T>> ReduceAsync(const T& input, const RankOrName& root,
                                  const ReduceOptions& options = {},
                                  CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kReduce, !kWaits, site, root}, options);
  }

  // Gives each rank the reduction of its own tensors and of all lower ranks'.
  template <typename T = TensorList>
  absl::StatusOr<ResultOf<T>> Scan(const T& input,
                                   const ScanOptions& options = {},
                                   CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kScan, kWaits, site}, options).Get();
  }
  template <typename T = TensorList>
  Future<ResultOf<T>> ScanAsync(const T& input, const ScanOptions& options = {},
                                CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kScan, !kWaits, site}, options);
  }

  // Gives every replica the root's tensors. The others' must have the same
  // dtypes and shapes, and are not read.
  template <typename T = TensorList>
  absl::StatusOr<ResultOf<T>> Broadcast(const T& input, const RankOrName& root,
                                        const BroadcastOptions& options = {},
                                        CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kBroadcast, kWaits, site, root}, options).Get();
  }
  template <typename T = TensorList>
  Future<ResultOf<T>> BroadcastAsync(const T& input, const RankOrName& root,
                                     const BroadcastOptions& options = {},
                                     CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kBroadcast, !kWaits, site, root}, options);
  }

  // Cuts the root's tensors along an axis, and gives each rank its part. The
  // others' say only how the result is structured, and may be empty.
  template <typename T = TensorList>
  absl::StatusOr<ResultOf<T>> Scatter(const T& input, const RankOrName& root,
                                      const ScatterOptions& options = {},
                                      CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kScatter, kWaits, site, root}, options).Get();
  }
  template <typename T = TensorList>
  Future<ResultOf<T>> ScatterAsync(const T& input, const RankOrName& root,
                                   const ScatterOptions& options = {},
                                   CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kScatter, !kWaits, site, root}, options);
  }

  // Reduces, and gives each rank its part of the result.
  template <typename T = TensorList>
  absl::StatusOr<ResultOf<T>> ReduceScatter(const T& input,
                                            const ScatterOptions& options = {},
                                            CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kReduceScatter, kWaits, site}, options).Get();
  }
  template <typename T = TensorList>
  Future<ResultOf<T>> ReduceScatterAsync(const T& input,
                                         const ScatterOptions& options = {},
                                         CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kReduceScatter, !kWaits, site}, options);
  }

  // Each replica cuts its tensors by splits of its own and sends each rank its
  // part, and gets the parts meant for it joined in rank order. Nobody needs to
  // know beforehand what the others will send.
  template <typename T = TensorList>
  absl::StatusOr<ResultOf<T>> AllToAll(const T& input,
                                       const ScatterOptions& options = {},
                                       CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kAllToAll, kWaits, site}, options).Get();
  }
  template <typename T = TensorList>
  Future<ResultOf<T>> AllToAllAsync(const T& input,
                                    const ScatterOptions& options = {},
                                    CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kAllToAll, !kWaits, site}, options);
  }

  // The same from parts that are cut already, one for each rank, to the parts
  // that each rank sent. They may differ in their first dimension only.
  absl::StatusOr<std::vector<Tensor>> AllToAllParts(
      absl::Span<const TensorView> parts, const CallOptions& options = {},
      CallSite site = CallSite::Here());

  // These two concern two replicas only, and match first in, first out per tag.
  // A Send ends when its Recv has taken it, so that both hear of a mismatch:
  // two replicas that each send first need SendAsync.
  template <typename T = TensorList>
  absl::Status Send(const T& input, const RankOrName& to,
                    const SendOptions& options = {},
                    CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kSend, kWaits, site, to}, options).Wait();
  }
  template <typename T = TensorList>
  AnyFuture SendAsync(const T& input, const RankOrName& to,
                      const SendOptions& options = {},
                      CallSite site = CallSite::Here()) {
    return Call(input, {Kind::kSend, !kWaits, site, to}, options);
  }

  // Takes one tensor of any dtype and shape from a rank, or from kAnyRank.
  absl::StatusOr<Tensor> Recv(const RankOrName& from,
                              const RecvOptions& options = {},
                              CallSite site = CallSite::Here()) {
    return RecvLike(TensorView(), from, options, site);
  }
  Future<Tensor> RecvAsync(const RankOrName& from,
                           const RecvOptions& options = {},
                           CallSite site = CallSite::Here()) {
    return RecvLikeAsync(TensorView(), from, options, site);
  }
  // Takes a nest with the structure of `like`, whose tensors may be empty.
  template <typename T = TensorList>
  absl::StatusOr<ResultOf<T>> RecvLike(const T& like, const RankOrName& from,
                                       const RecvOptions& options = {},
                                       CallSite site = CallSite::Here()) {
    return Call(like, {Kind::kRecv, kWaits, site, from}, options).Get();
  }
  template <typename T = TensorList>
  Future<ResultOf<T>> RecvLikeAsync(const T& like, const RankOrName& from,
                                    const RecvOptions& options = {},
                                    CallSite site = CallSite::Here()) {
    return Call(like, {Kind::kRecv, !kWaits, site, from}, options);
  }

  // Sends to one rank while it receives a nest of the same structure from
  // another, as round a ring. Both may be this replica.
  template <typename T = TensorList>
  absl::StatusOr<ResultOf<T>> SendRecv(const T& input, const RankOrName& to,
                                       const RankOrName& from,
                                       const RecvOptions& options = {},
                                       CallSite site = CallSite::Here()) {
    if (IsSelf(to) && IsSelf(from)) {
      if (options.source != nullptr) *options.source = rank();
      return Copy(input, options.out, site);
    }
    if (absl::Status status = CheckPeers(to, from); !status.ok()) return status;
    const SendOptions sending = {options.tag, options.name, options.timeout};
    // The output may be the input.
    const bool copies = !options.out.tensors().empty();
    const absl::StatusOr<ResultOf<T>> copy =
        copies ? Copy(input, {}, site) : ResultOf<T>();
    const AnyFuture sent = copies && copy.ok()
                               ? SendAsync(*copy, to, sending, site)
                               : SendAsync(input, to, sending, site);
    absl::StatusOr<ResultOf<T>> received = RecvLike(input, from, options, site);
    if (absl::Status status = sent.Wait(); received.ok() && !status.ok())
      return status;
    return received;
  }

  // Waits until every replica has called it.
  absl::Status Barrier(const CallOptions& options = {},
                       CallSite site = CallSite::Here());
  AnyFuture BarrierAsync(const CallOptions& options = {},
                         CallSite site = CallSite::Here());

  // Checks that all replicas' tensors have the same bits, by digests alone.
  // Otherwise it returns INVALID_ARGUMENT, which names the ranks that differ
  // and the first tensor that does.
  template <typename T = TensorList>
  absl::Status CheckEqual(const T& input, const CallOptions& options = {},
                          CallSite site = CallSite::Here()) {
    internal::Flattened flat(input);
    internal::AddPaths(flat.blank, "x", flat.leaves.paths);
    return Start(flat.leaves, {Kind::kCheckEqual, kWaits, site}, options)
        .Wait();
  }

  // Takes the turn of a call that this replica cannot make, say for want of its
  // input. The call fails on every replica with `reason`, and the group stays
  // in step. Returns that error.
  absl::Status Refuse(const absl::Status& reason,
                      const CallOptions& options = {},
                      CallSite site = CallSite::Here());

  // A group of some of this one's ranks, by default in rising order. Its
  // members call this, and nobody else; it waits for them all. Subgroups may
  // overlap and work at the same time. A timeout or an abort breaks only its
  // own group. A replica leaves its subgroups when it closes or reforms their
  // parent.
  absl::StatusOr<Group> Subgroup(absl::Span<const int> ranks,
                                 const SubgroupOptions& options = {},
                                 CallSite site = CallSite::Here());

  // All replicas call it, and each gets the subgroup of those with its color.
  // Their ranks go by `key`, and then by their ranks here. One that has no
  // color gets a group of one.
  absl::StatusOr<Group> Split(std::optional<int64_t> color, int64_t key = 0,
                              const SubgroupOptions& options = {},
                              CallSite site = CallSite::Here());

  // A subgroup of whichever `group_size` replicas call this with `group_key`,
  // as the resolver finds them. With a `key` on each call, this is the
  // low-level form of TensorFlow's collectives. Replicas that give one key
  // different sizes get INVALID_ARGUMENT, and so does one for whom there is no
  // room.
  absl::StatusOr<Group> Assemble(int64_t group_key, int group_size,
                                 std::optional<absl::Duration> timeout = {},
                                 CallSite site = CallSite::Here());

  // A contiguous tensor of zeros in memory shared with the daemon, which then
  // works on it in place. Ordinary memory if the daemon is on another host. It
  // stays valid after the group closes. If there is a gpu(), the tensor is on
  // it, and lasts no longer than the daemon.
  absl::StatusOr<Tensor> Empty(Shape shape, DType dtype);

  // Votes on a step. Returns true if every replica said ok, and false if one
  // did not or the group was already broken. An error means that the group
  // broke after this vote: Reform then tells whether the step was committed.
  absl::StatusOr<bool> Commit(bool ok, const CallOptions& options = {},
                              CallSite site = CallSite::Here());
  // The number of steps that the group has committed.
  int64_t committed() const;

  // Moves the group, broken or healthy, to its next epoch and renumbers the
  // ranks. Waits for all of the job's replicas or, given min_size here or at
  // Connect, until every live one has called, or for 5 s more once that many
  // have. Replicas that wait in Connect join. Returns committed(), on which all
  // members then agree.
  //
  // After DEADLINE_EXCEEDED the group is broken, and it may be called again. On
  // a subgroup it returns FAILED_PRECONDITION.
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
  friend class client::ReplicaThreads;
  friend class python::Call;
  friend class python::Checker;

  using Kind = collectives::Collective;
  using Form = internal::CallForm;
  static constexpr bool kWaits = true;

  Group(std::shared_ptr<client::Session> session,
        std::shared_ptr<const client::Subgroup> subgroup);

  template <typename T, typename Options>
  Future<ResultOf<T>> Call(const T& input, Form form, const Options& options) {
    internal::Leaves leaves;
    ResultOf<T> blank = internal::Nest<T>::Flatten(input, leaves);
    return {Start(leaves, std::move(form), options), std::move(blank)};
  }
  // With the checks and the results of any call.
  template <typename T>
  absl::StatusOr<ResultOf<T>> Copy(const T& input, const Outputs& out,
                                   CallSite site) {
    absl::StatusOr<Group> alone = Subgroup({rank()}, {}, site);
    if (!alone.ok()) return alone.status();
    return alone->Broadcast(input, 0, {.out = out}, site);
  }
  // A name that is no member's is an error. A rank is for the daemon to check.
  absl::StatusOr<int> RankOf(const RankOrName& member) const;
  // Or one half of a SendRecv would wait for a partner with the same mistake.
  absl::Status CheckPeers(const RankOrName& to, const RankOrName& from) const;
  bool IsSelf(const RankOrName& member) const {
    return RankOf(member).value_or(-1) == rank();
  }
  template <typename Options>
  AnyFuture Start(const internal::Leaves& leaves, Form form,
                  const Options& options);
  AnyFuture Start(client::CallSpec spec);

  std::shared_ptr<client::Session> session_;
  std::shared_ptr<const client::Subgroup> subgroup_;  // Null if it connected.
};

}  // namespace muster
