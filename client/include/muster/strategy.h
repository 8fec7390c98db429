// Runs the same code on several devices, of one worker or of many.
//
//   absl::StatusOr<muster::Strategy> strategy = muster::Strategy::Create(
//       {.arrangement = muster::Arrangement::kMirrored,
//        .devices = {"cpu:0", "cpu:1"}});
//   auto losses = strategy->Run([&](muster::ReplicaContext& replica) {...});
//   auto total = strategy->Reduce(*losses);
//
// Each device has a replica with a thread of its own. Code is either in replica
// context, inside Run, or else in cross-replica context. Run, Gather and Reduce
// need the latter, and every process must call them in the same order.
// docs/strategies.md has the details.
//
// One thread at a time may call a Strategy. Its const methods are thread-safe.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "muster/device_scope.h"     // IWYU pragma: export
#include "muster/group.h"            // IWYU pragma: export
#include "muster/replica_context.h"  // IWYU pragma: export

namespace muster {

enum class Arrangement : uint8_t {
  // These four start a daemon of their own, whatever the environment says.
  kDefault,         // One replica, on cpu:0.
  kOneDevice,       // One replica, on the device that is named.
  kMirrored,        // A replica and a copy of each variable on each device.
  kCentralStorage,  // The same, but with one copy for all.
  // Mirrored over a cluster, in which each process takes some devices.
  kMultiWorkerMirrored,
  // Mirrored over the devices of a cluster's only worker, by way of TCP.
  kRemoteWorker,
  kTpu,  // Refused, with UNIMPLEMENTED.
};

// "default", "one_device", "mirrored", "central_storage",
// "multi_worker_mirrored", "remote_worker" or "tpu", and back.
absl::string_view NameOf(Arrangement arrangement);
absl::StatusOr<Arrangement> ParseArrangement(absl::string_view name);

struct StrategyOptions {
  Arrangement arrangement = Arrangement::kDefault;
  // Partial or full names. Replicas go in the order of their numbers. The
  // default is cpu:0 on a daemon of its own, and otherwise all of the worker's
  // or, for kMultiWorkerMirrored, the one in MUSTER_DEVICE if that is set.
  std::vector<std::string> devices;
  // The daemon, for kMultiWorkerMirrored and kRemoteWorker. The default is
  // MUSTER_ADDRESS. Without that, the first starts its host's daemon, as
  // Connect does. For kOneDevice, it is any of the cluster that has the device.
  std::string address;
  // As in ConnectOptions.
  std::optional<absl::Duration> timeout;
};

// Where this process stands in its cluster.
struct ClusterResolver {
  // The workers' addresses, by job and index.
  std::map<std::string, std::vector<std::string>> spec;
  // This process's worker, and its address.
  std::string task_type;
  int task_index = 0;
  std::string master;
  // That worker's GPUs.
  int num_accelerators = 0;
  // Whether this process holds rank 0. Exactly one does, on the first worker.
  bool is_chief = false;
};

// For reading only this process's share of the input. See muster/input.h.
struct InputContext {
  // INVALID_ARGUMENT unless the replicas can share it evenly.
  absl::StatusOr<int64_t> PerReplicaBatchSize(int64_t global_batch_size) const;

  // Each process is a pipeline.
  int pipeline_id = 0;
  int num_pipelines = 1;
  int num_replicas = 1;
};

class Strategy {
 public:
  // Takes the devices, and waits for the other processes if there are any.
  // Returns the errors of Group::Connect, INVALID_ARGUMENT for options that do
  // not fit the arrangement, and UNIMPLEMENTED for a TPU.
  static absl::StatusOr<Strategy> Create(const StrategyOptions& options = {});

  Strategy(Strategy&&) noexcept = default;
  Strategy& operator=(Strategy&& other) noexcept;
  // Leaves the cluster. It must not be in Run.
  ~Strategy();

  Arrangement arrangement() const;
  // The number of replicas in all processes.
  int size() const;
  // This process's ranks, and the full names of their devices.
  const std::vector<int>& local_ranks() const;
  const std::vector<std::string>& local_devices() const;
  const ClusterResolver& cluster_resolver() const;
  const InputContext& input_context() const;

  // The full name of `device`. Parts that it lacks come from this thread's
  // DeviceScopes, and then from CPU:0 of this process's worker.
  absl::StatusOr<std::string> CanonicalDevice(
      absl::string_view device = "") const;

  // Calls function(ReplicaContext&) on each local replica's thread, and waits
  // until all replicas of all processes have returned. If `function` gives T or
  // absl::StatusOr<T>, the result is absl::StatusOr<PerReplica<T>>, and
  // otherwise absl::Status.
  //
  // When a replica fails or throws, the others' later calls fail too, and Run
  // returns the cause in every process. The strategy stays usable, unless a
  // call timed out or a peer was lost.
  template <typename Function>
  auto Run(Function function, CallSite site = CallSite::Here()) {
    return Collect(site, function);
  }

  // Calls make(rank) for each local replica, on this thread.
  template <typename Make>
  auto Distribute(Make make) const {
    return PerReplica<std::decay_t<std::invoke_result_t<Make&, int>>>(
        static_cast<int>(local_ranks().size()),
        [&](int local) { return make(local_ranks()[local]); });
  }

  // Group::AllGather and Group::AllReduce of all replicas' values, which are
  // tensors or nests. Each process gets one result.
  template <typename T>
  absl::StatusOr<ResultOf<T>> Gather(const PerReplica<T>& values,
                                     const GatherOptions& options = {},
                                     CallSite site = CallSite::Here()) {
    return Combine(values, options, site,
                   [&](Group& group, const auto& value, const auto& own) {
                     return group.AllGather(value, own, site);
                   });
  }
  template <typename T>
  absl::StatusOr<ResultOf<T>> Reduce(const PerReplica<T>& values,
                                     const ReduceOptions& options = {},
                                     CallSite site = CallSite::Here()) {
    return Combine(values, options, site,
                   [&](Group& group, const auto& value, const auto& own) {
                     return group.AllReduce(value, own, site);
                   });
  }

 private:
  friend class Iterator;
  friend class Variable;

  explicit Strategy(std::shared_ptr<client::ReplicaThreads> threads)
      : threads_(std::move(threads)) {}

  // `run` is the site of a Run, and nothing for one collective call.
  absl::Status OnReplicas(
      std::optional<CallSite> run,
      absl::FunctionRef<absl::Status(ReplicaContext&)> function);
  absl::Status CheckCount(size_t values) const;
  // Copies of all the leaves if any overlaps `out`, and otherwise none.
  static absl::StatusOr<std::vector<Tensor>> CopyIfOverwritten(
      const internal::Leaves& leaves, const Outputs& out);

  template <typename Function>
  auto Collect(std::optional<CallSite> run, Function& function) {
    using Result =
        decltype(internal::Invoke(function, std::declval<ReplicaContext&>()));
    std::vector<Result> results(local_ranks().size());
    absl::Status status = OnReplicas(run, [&](ReplicaContext& replica) {
      return internal::StatusOf(results[replica.local_rank()] =
                                    internal::Invoke(function, replica));
    });
    if constexpr (std::is_same_v<Result, absl::Status>) {
      return status;
    } else {
      using Values = PerReplica<typename Result::value_type>;
      if (!status.ok()) return absl::StatusOr<Values>(std::move(status));
      return absl::StatusOr<Values>(
          Values(static_cast<int>(results.size()),
                 [&](int local) { return *std::move(results[local]); }));
    }
  }

  // Only the first local replica fills the caller's outputs.
  template <typename T, typename Options, typename Call>
  absl::StatusOr<ResultOf<T>> Combine(const PerReplica<T>& values,
                                      const Options& options, CallSite site,
                                      Call call) {
    const CallOptions turn = {options.name, options.key, options.timeout};
    Options others = options;
    others.out = {};
    if constexpr (requires { others.sizes; }) others.sizes = nullptr;
    auto each = [&](ReplicaContext& replica) -> absl::StatusOr<ResultOf<T>> {
      Group& group = replica.group();
      const absl::Status status = CheckCount(values.local().size());
      if (!status.ok()) return group.Refuse(status, turn, site);
      const T& value = values[replica];
      if (replica.local_rank() == 0) return call(group, value, options);
      const internal::Flattened flat(value);
      const auto copies = CopyIfOverwritten(flat.leaves, options.out);
      if (!copies.ok()) return group.Refuse(copies.status(), turn, site);
      return copies->empty() ? call(group, value, others)
                             : call(group, flat.With(*copies), others);
    };
    const auto results = Collect(std::nullopt, each);
    if (!results.ok()) return results.status();
    return results->local().front();
  }

  std::shared_ptr<client::ReplicaThreads> threads_;
};

}  // namespace muster
