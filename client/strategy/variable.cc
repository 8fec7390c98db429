#include "muster/variable.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/ops/arithmetic.h"
#include "client/strategy/replica_threads.h"
#include "cluster/spec/device.h"
#include "collectives/base/errors.h"
#include "collectives/base/mutex.h"
#include "collectives/base/status_macros.h"
#include "collectives/tensor/shape.h"

namespace muster {
namespace {

using collectives::Invalid;
using collectives::ToString;

enum class Method : uint8_t { kAssign, kAdd, kSubtract };

// These three are indexed by their enums.
constexpr std::array kMethods = {"assign", "assign_add", "assign_sub"};
constexpr std::array kSynchronizations = {"on write", "on read"};
constexpr std::array kAggregations = {"none", "sum", "mean",
                                      "only first replica"};

// Variables are kept on the host, wherever their updates come from.
absl::StatusOr<Tensor> OnHost(absl::StatusOr<Tensor> value) {
  if (!value.ok() || !value->gpu()) return value;
  return Tensor::CopyOf(*value);
}

// This replica's part of `total`, such that the parts' sum is exactly that.
// They are equal where rounding allows it, and otherwise rank 0 takes all.
absl::StatusOr<Tensor> ShareOf(const Tensor& total, Group& group,
                               const std::string& name, CallSite site) {
  absl::StatusOr<Tensor> share =
      client::IsFloating(total.dtype())
          ? client::Divide(total, group.size())
          : client::Zeros(total.shape(), total.dtype());
  if (!share.ok()) return group.Refuse(share.status(), {.name = name}, site);
  MUSTER_ASSIGN_OR_RETURN(Tensor sum,
                          group.AllReduce(*share, {.name = name}, site));
  const int64_t width = SizeOf(total.dtype());
  for (int64_t at = 0; at < total.num_bytes(); at += width) {
    if (std::memcmp(sum.data() + at, total.data() + at, width) == 0) continue;
    if (group.rank() == 0) {
      std::memcpy(share->mutable_data() + at, total.data() + at, width);
    } else {
      std::memset(share->mutable_data() + at, 0, width);
    }
  }
  return share;
}

}  // namespace

// A copy is never written: an update replaces it. So a read costs nothing, and
// what it returned stays valid.
class Variable::State {
 public:
  State(std::shared_ptr<client::ReplicaThreads> owner,
        const TensorView& initial, VariableOptions given)
      : threads(std::move(owner)),
        options(Named(std::move(given), Numbered())),
        label(options.name == Numbered()
                  ? options.name
                  : absl::StrCat(options.name, " (", Numbered(), ")")),
        dtype(initial.dtype()),
        shape(initial.shape()),
        devices(central() ? std::vector{cluster::FullDeviceName(
                                threads->placement().worker, 0)}
                          : threads->placement().devices),
        copies_(devices.size()) {}

  absl::Status Initialize(const TensorView& initial, CallSite site) {
    return threads->Call([&](ReplicaContext& replica) {
      const auto when = static_cast<size_t>(options.synchronization);
      const auto how = static_cast<size_t>(options.aggregation);
      Group& group = replica.group();
      if (when >= kSynchronizations.size() || how >= kAggregations.size()) {
        return group.Refuse(Invalid("unknown synchronization or aggregation"),
                            {}, site);
      }
      const std::string name =
          absl::StrCat("create ", label, ": ", kSynchronizations[when], ", ",
                       kAggregations[how], trainable() ? ", trainable" : "");
      if (options.aggregation == Aggregation::kMean &&
          !client::IsFloating(dtype)) {
        return group.Refuse(
            Invalid("a variable of ", NameOf(dtype), " cannot hold a mean"),
            {.name = name}, site);
      }
      return Apply(replica, Method::kAssign,
                   OnHost(group.Broadcast(initial, 0, {.name = name}, site)));
    });
  }

  absl::StatusOr<TensorView> Read(CallSite site) const {
    if (const ReplicaContext* replica = ReplicaContext::Current();
        replica != nullptr && !threads->Owns(*replica)) {
      return OfAnotherStrategy();
    }
    if (!client::ReplicaThreads::InDeviceScope()) {
      if (mirrored()) return CopyAt(0);
      return Save(site);
    }
    MUSTER_ASSIGN_OR_RETURN(const std::string device,
                            threads->CanonicalDevice(""));
    if (central()) return CopyAt(0);
    const auto found = std::find(devices.begin(), devices.end(), device);
    if (found != devices.end()) return CopyAt(found - devices.begin());
    return Invalid("This process has no copy of ", options.name, " on ", device,
                   ", only on ", absl::StrJoin(devices, ", "), ".");
  }

  absl::StatusOr<TensorView> Save(CallSite site) const {
    const std::string name = "read " + label;
    TensorView value;
    const absl::Status status = threads->Call([&](ReplicaContext& replica) {
      Group& group = replica.group();
      if (absl::Status why = CheckHasValue(); !why.ok()) {
        return group.Refuse(why, {.name = name}, site);
      }
      const TensorView own = CopyAt(PlaceOf(replica));
      const absl::StatusOr<Tensor> result =
          mirrored() ? group.Broadcast(own, 0, {.name = name}, site)
                     : Aggregate(group, own, name, site);
      if (result.ok() && replica.local_rank() == 0) value = *result;
      return result.status();
    });
    if (!status.ok()) return status;
    return value;
  }

  absl::Status Update(Method method, const TensorView& value, CallSite site) {
    ReplicaContext* const current = ReplicaContext::Current();
    if (current == nullptr) {
      return threads->Call([&](ReplicaContext& replica) {
        return UpdateAcross(replica, method, value, site);
      });
    }
    if (!threads->Owns(*current)) return OfAnotherStrategy();
    return UpdateOn(*current, method, value, site);
  }

  bool trainable() const { return options.trainable.value_or(mirrored()); }

  const std::shared_ptr<client::ReplicaThreads> threads;
  const VariableOptions options;
  // For the roll call. It differs even between variables of one name.
  const std::string label;
  const DType dtype;
  const Shape shape;
  const std::vector<std::string> devices;

 private:
  static VariableOptions Named(VariableOptions options, std::string otherwise) {
    if (options.name.empty()) options.name = std::move(otherwise);
    return options;
  }
  std::string Numbered() const {
    return absl::StrCat("variable ", threads->variables() + 1);
  }

  bool mirrored() const {
    return options.synchronization == Synchronization::kOnWrite;
  }
  // Whether all replicas share one copy.
  bool central() const {
    return mirrored() &&
           threads->placement().arrangement == Arrangement::kCentralStorage;
  }
  size_t PlaceOf(const ReplicaContext& replica) const {
    return central() ? 0 : replica.local_rank();
  }
  std::string TitleOf(Method method) const {
    return absl::StrCat(kMethods[static_cast<int>(method)], " ", label);
  }

  absl::Status OfAnotherStrategy() const {
    return absl::FailedPreconditionError(absl::StrCat(
        "A replica has used ", options.name, ", of another strategy."));
  }

  absl::Status CheckHasValue() const {
    if (mirrored() || options.aggregation != Aggregation::kNone) {
      return absl::OkStatus();
    }
    return Invalid(
        "a sync-on-read variable without an aggregation has no value in "
        "cross-replica context");
  }

  absl::Status Check(Method method, const TensorView& value) const {
    if (!value.status().ok()) return value.status();
    if (value.dtype() != dtype || value.shape() != shape) {
      return Invalid("the value is ", ToString(value.dtype(), value.shape()),
                     ", but the variable is ", ToString(dtype, shape));
    }
    if (method != Method::kAssign &&
        (dtype == DType::kBool || IsFloat8(dtype))) {
      return Invalid("a variable of ", NameOf(dtype), " can only be assigned");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Tensor> Aggregate(Group& group, const TensorView& value,
                                   const std::string& name,
                                   CallSite site) const {
    if (options.aggregation == Aggregation::kSum ||
        options.aggregation == Aggregation::kMean) {
      const ReduceOptions reduce = {
          .op = options.aggregation == Aggregation::kSum ? ReduceOp::kSum
                                                         : ReduceOp::kMean,
          .name = name};
      return central() ? group.Reduce(value, 0, reduce, site)
                       : group.AllReduce(value, reduce, site);
    }
    return group.Broadcast(value, 0, {.name = name}, site);
  }

  // In replica context.
  absl::Status UpdateOn(ReplicaContext& replica, Method method,
                        const TensorView& value, CallSite site) {
    Group& group = replica.group();
    const std::string name = TitleOf(method);
    const bool aggregates = options.aggregation != Aggregation::kNone;
    absl::Status status = Check(method, value);
    if (!mirrored() || (!aggregates && !central())) {
      if (!status.ok()) {
        return Invalid("Bad argument in ", name, ": ", status.message(), ".");
      }
      return Store(replica.local_rank(), method, Tensor::CopyOf(value));
    }
    if (!aggregates && replica.size() > 1) {
      status.Update(
          Invalid("replicas share this variable's one copy, so it needs an "
                  "aggregation, or an update in MergeCall"));
    }
    if (!status.ok()) return group.Refuse(status, {.name = name}, site);
    status =
        Apply(replica, method, OnHost(Aggregate(group, value, name, site)));
    // No replica may read the one copy before rank 0 has replaced it.
    return status.ok() && central() ? group.Barrier({.name = name}, site)
                                    : status;
  }

  // One replica's part of an update in cross-replica context.
  absl::Status UpdateAcross(ReplicaContext& replica, Method method,
                            const TensorView& value, CallSite site) {
    Group& group = replica.group();
    const std::string name = TitleOf(method);
    const bool summed = !mirrored() && options.aggregation == Aggregation::kSum;
    absl::Status status = Check(method, value);
    status.Update(CheckHasValue());
    if (summed && method != Method::kAssign) {
      status.Update(
          Invalid("a sync-on-read sum can only be assigned in cross-replica "
                  "context; add to it inside Run"));
    }
    if (!status.ok()) return group.Refuse(status, {.name = name}, site);
    absl::StatusOr<Tensor> agreed =
        OnHost(group.Broadcast(value, 0, {.name = name}, site));
    if (agreed.ok() && summed) agreed = ShareOf(*agreed, group, name, site);
    return Apply(replica, method, agreed);
  }

  // Makes an update that all replicas have agreed on.
  absl::Status Apply(const ReplicaContext& replica, Method method,
                     const absl::StatusOr<Tensor>& value) {
    absl::Status status = central() && replica.local_rank() > 0
                              ? value.status()
                              : Store(PlaceOf(replica), method, value);
    if (status.ok()) threads->CountUpdate(replica);
    return status;
  }

  // Takes `value` for its own. Only one thread stores to each place.
  absl::Status Store(size_t place, Method method,
                     absl::StatusOr<Tensor> value) {
    if (value.ok() && method != Method::kAssign) {
      value = method == Method::kAdd ? client::Add(CopyAt(place), *value)
                                     : client::Subtract(CopyAt(place), *value);
    }
    if (!value.ok()) return value.status();
    const MutexLock lock(mutex_);
    copies_[place] = *std::move(value);
    return absl::OkStatus();
  }

  TensorView CopyAt(size_t place) const {
    const MutexLock lock(mutex_);
    return copies_[place];
  }

  mutable Mutex mutex_;
  std::vector<TensorView> copies_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<Variable> Variable::Create(Strategy& strategy,
                                          const TensorView& initial,
                                          const VariableOptions& options,
                                          CallSite site) {
  auto state = std::make_shared<State>(strategy.threads_, initial, options);
  MUSTER_RETURN_IF_ERROR(state->Initialize(initial, site));
  strategy.threads_->CountVariable();
  return Variable(std::move(state));
}

const std::string& Variable::name() const { return state_->options.name; }
DType Variable::dtype() const { return state_->dtype; }
const Shape& Variable::shape() const { return state_->shape; }
bool Variable::trainable() const { return state_->trainable(); }

Synchronization Variable::synchronization() const {
  return state_->options.synchronization;
}

Aggregation Variable::aggregation() const {
  return state_->options.aggregation;
}

const std::vector<std::string>& Variable::devices() const {
  return state_->devices;
}

absl::StatusOr<TensorView> Variable::Read(CallSite site) const {
  return state_->Read(site);
}
absl::StatusOr<TensorView> Variable::Save(CallSite site) const {
  return state_->Save(site);
}

absl::Status Variable::Assign(const TensorView& value, CallSite site) {
  return state_->Update(Method::kAssign, value, site);
}

absl::Status Variable::AssignAdd(const TensorView& value, CallSite site) {
  return state_->Update(Method::kAdd, value, site);
}

absl::Status Variable::AssignSub(const TensorView& value, CallSite site) {
  return state_->Update(Method::kSubtract, value, site);
}

}  // namespace muster
