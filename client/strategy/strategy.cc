#include "muster/strategy.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "client/memory/footprint.h"
#include "client/ops/arithmetic.h"
#include "client/os/fork_guard.h"
#include "client/strategy/attachment.h"
#include "client/strategy/replica_threads.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/status_macros.h"

namespace muster {
namespace {

// Indexed by Arrangement.
constexpr std::array<absl::string_view, 7> kArrangements = {
    "default",
    "one_device",
    "mirrored",
    "central_storage",
    "multi_worker_mirrored",
    "remote_worker",
    "tpu"};

}  // namespace

absl::string_view NameOf(Arrangement arrangement) {
  const auto index = static_cast<size_t>(arrangement);
  return index < kArrangements.size() ? kArrangements[index] : "unknown";
}

absl::StatusOr<Arrangement> ParseArrangement(absl::string_view name) {
  const auto found =
      std::find(kArrangements.begin(), kArrangements.end(), name);
  if (found == kArrangements.end()) {
    return absl::InvalidArgumentError(
        cluster::UnknownWord("arrangement", name, kArrangements));
  }
  return static_cast<Arrangement>(found - kArrangements.begin());
}

absl::StatusOr<int64_t> InputContext::PerReplicaBatchSize(
    int64_t global_batch_size) const {
  if (global_batch_size > 0 && global_batch_size % num_replicas == 0) {
    return global_batch_size / num_replicas;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("A global batch of ", global_batch_size,
                   " cannot be shared evenly by ", num_replicas, " replicas."));
}

absl::StatusOr<Strategy> Strategy::Create(const StrategyOptions& options) {
  MUSTER_ASSIGN_OR_RETURN(client::Attachment attachment,
                          client::Attach(options));
  // A forked child has none of the threads that the destructor would join.
  return Strategy({new client::ReplicaThreads(std::move(attachment)),
                   [generation = client::ForkGeneration()](
                       client::ReplicaThreads* threads) {
                     if (generation == client::ForkGeneration()) delete threads;
                   }});
}

Strategy& Strategy::operator=(Strategy&& other) noexcept {
  const Strategy old(std::exchange(threads_, std::move(other.threads_)));
  return *this;
}

Strategy::~Strategy() {
  if (threads_ != nullptr) threads_->Close();
}

Arrangement Strategy::arrangement() const {
  return threads_->placement().arrangement;
}

int Strategy::size() const { return input_context().num_replicas; }

const std::vector<int>& Strategy::local_ranks() const {
  return threads_->placement().ranks;
}

const std::vector<std::string>& Strategy::local_devices() const {
  return threads_->placement().devices;
}

const ClusterResolver& Strategy::cluster_resolver() const {
  return threads_->placement().resolver;
}

const InputContext& Strategy::input_context() const {
  return threads_->placement().input;
}

absl::StatusOr<std::string> Strategy::CanonicalDevice(
    absl::string_view device) const {
  return threads_->CanonicalDevice(device);
}

absl::Status Strategy::OnReplicas(
    std::optional<CallSite> run,
    absl::FunctionRef<absl::Status(ReplicaContext&)> function) {
  return run ? threads_->Run(function, *run) : threads_->Call(function);
}

absl::Status Strategy::CheckCount(size_t values) const {
  if (values == local_ranks().size()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("there are ", values, " values for ", local_ranks().size(),
                   " local replicas"));
}

absl::StatusOr<std::vector<Tensor>> Strategy::CopyIfOverwritten(
    const internal::Leaves& leaves, const Outputs& out) {
  if (!client::Footprint(absl::MakeConstSpan(leaves.dense))
           .Meets(client::Footprint(out.tensors()))) {
    return std::vector<Tensor>();
  }
  return client::MapTensors(leaves.dense, [](const TensorView& leaf) {
    return Tensor::CopyOf(leaf, leaf.gpu());
  });
}

}  // namespace muster
