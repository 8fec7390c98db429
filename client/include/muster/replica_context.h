// What a function that Strategy::Run calls knows of its replica, and values
// that differ from replica to replica.

#pragma once

#include <optional>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "muster/group.h"

namespace muster {

namespace client {
class ReplicaThreads;
}  // namespace client

template <typename T>
class PerReplica;

namespace internal {

inline const absl::Status& StatusOf(const absl::Status& status) {
  return status;
}
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Gives a function that cannot fail the result type of one that can.
template <typename Function, typename... Arguments>
auto Invoke(Function& function, Arguments&... arguments) {
  using Result = std::invoke_result_t<Function&, Arguments&...>;
  if constexpr (std::is_void_v<Result>) {
    function(arguments...);
    return absl::OkStatus();
  } else if constexpr (requires(Result result) { StatusOf(result); }) {
    return function(arguments...);
  } else {
    return absl::StatusOr<std::decay_t<Result>>(function(arguments...));
  }
}

template <typename Argument, typename Result>
struct MergeSlot {
  Argument argument;
  std::optional<Result> result;
};

// One replica's MergeCall, without its types.
struct MergeRequest {
  const std::type_info& slot_type;
  void* slot;
  CallSite site;
  // Takes every local replica's slot.
  absl::FunctionRef<absl::Status(absl::Span<void* const>)> merge;
};

}  // namespace internal

// Its strategy owns it, and only its replica's thread may call it.
class ReplicaContext {
 public:
  // This thread's. Null outside Run and inside a merge function, which is to
  // say in cross-replica context.
  static ReplicaContext* Current();

  ReplicaContext(const ReplicaContext&) = delete;
  ReplicaContext& operator=(const ReplicaContext&) = delete;

  // Among the replicas of all processes.
  int rank() const { return group_.rank(); }
  int size() const { return group_.size(); }
  // Among those of this process.
  int local_rank() const { return local_rank_; }
  // "/job:worker/replica:0/task:1/device:CPU:0".
  std::string device() const { return group_.device(); }
  // The collectives. The strategy closes this group, and it cannot reform.
  Group& group() { return group_; }

  // Waits until every replica has called it, and runs the first local replica's
  // `merge` once in each process, in cross-replica context. That may use the
  // strategy, Run included. Each replica gets a copy of what it returns:
  // absl::Status for void or a status, and otherwise absl::StatusOr.
  template <typename Merge>
  auto MergeCall(Merge merge, CallSite site = CallSite::Here()) {
    return MergeCall([&](const PerReplica<std::monostate>&) { return merge(); },
                     std::monostate(), site);
  }

  // The same, but `merge` gets the local replicas' arguments as a PerReplica.
  template <typename Merge, typename Argument>
  auto MergeCall(Merge merge, Argument argument,
                 CallSite site = CallSite::Here()) {
    using Arguments = const PerReplica<Argument>;
    using Result =
        decltype(internal::Invoke(merge, std::declval<Arguments&>()));
    using Slot = internal::MergeSlot<Argument, Result>;
    const auto merge_slots = [&](absl::Span<void* const> slots) {
      Arguments arguments(static_cast<int>(slots.size()), [&](int local) {
        return std::move(static_cast<Slot*>(slots[local])->argument);
      });
      const Result result = internal::Invoke(merge, arguments);
      for (void* slot : slots) static_cast<Slot*>(slot)->result = result;
      return absl::Status(internal::StatusOf(result));
    };
    Slot slot = {std::move(argument), std::nullopt};
    absl::Status status = Meet({typeid(Slot), &slot, site, merge_slots});
    return status.ok() ? *std::move(slot.result) : Result(std::move(status));
  }

 private:
  friend class client::ReplicaThreads;

  ReplicaContext(client::ReplicaThreads& threads, int local_rank, Group group)
      : threads_(threads), local_rank_(local_rank), group_(std::move(group)) {}

  absl::Status Meet(const internal::MergeRequest& request);

  client::ReplicaThreads& threads_;
  const int local_rank_;
  Group group_;
};

// A value for each replica of this process. Run and Distribute make them.
// Replicas may each use their own at the same time.
template <typename T>
class PerReplica {
 public:
  // Calls make(local_rank) for each.
  template <typename Make>
  PerReplica(int count, Make make) {
    values_.reserve(count);
    for (int local = 0; local < count; ++local) values_.push_back(make(local));
  }

  const T& operator[](const ReplicaContext& replica) const {
    return values_.at(replica.local_rank());
  }
  T& operator[](const ReplicaContext& replica) {
    return values_.at(replica.local_rank());
  }
  // By local rank.
  absl::Span<const T> local() const { return values_; }

 private:
  absl::InlinedVector<T, 1> values_;
};

}  // namespace muster
