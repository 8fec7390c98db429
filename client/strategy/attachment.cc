#include "client/strategy/attachment.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/channel/find_worker.h"
#include "client/launch/host_daemon.h"
#include "client/os/interruption.h"
#include "client/os/timeout.h"
#include "cluster/spec/device.h"
#include "cluster/spec/environment.h"
#include "collectives/base/status_macros.h"
#include "collectives/cuda/cuda_library.h"

namespace muster::client {
namespace {

std::vector<int> Range(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// Makes groups at the same time, since each waits for the others. So the first
// that fails interrupts the rest.
template <typename Make>
absl::Status MakeGroups(size_t count, std::vector<Group>& groups, Make make) {
  std::vector<std::future<absl::StatusOr<Group>>> futures;
  futures.reserve(count);
  std::atomic<bool> interrupted = false;
  absl::Status first_error;
  std::once_flag failed;
  for (size_t i = 0; i < count; ++i) {
    futures.push_back(std::async(std::launch::async, [&, i] {
      const Interruption interruption([&] { return interrupted.load(); });
      absl::StatusOr<Group> group = make(i);
      if (group.ok()) return group;
      std::call_once(failed, [&] { first_error = group.status(); });
      interrupted = true;
      return group;
    }));
  }
  for (auto& future : futures) {
    while (future.wait_for(absl::ToChronoNanoseconds(Interruption::kPeriod)) ==
           std::future_status::timeout) {
      if (Interruption::HasCome()) interrupted = true;
    }
    absl::StatusOr<Group> group = future.get();
    if (group.ok()) groups.push_back(*std::move(group));
  }
  return first_error;
}

// For a job of this process alone.
std::string NewJobName() {
  return absl::StrCat("strategy-", absl::Hex(std::random_device()()), "-",
                      getpid());
}

// The slots in rising order, or all if none is named.
absl::StatusOr<std::vector<int>> ParseSlots(
    const std::vector<std::string>& names, const cluster::Task& worker,
    const cluster::Devices& devices) {
  if (names.empty()) return Range(devices.size());
  std::vector<int> slots;
  for (const std::string& name : names) {
    MUSTER_ASSIGN_OR_RETURN(const int slot, ParseDevice(name, worker, devices));
    if (std::count(slots.begin(), slots.end(), slot) > 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("The devices name ", devices.NameOf(slot), " twice."));
    }
    slots.push_back(slot);
  }
  std::sort(slots.begin(), slots.end());
  return slots;
}

// The fewest devices that include those of these names.
absl::StatusOr<cluster::Devices> DevicesFor(
    const std::vector<std::string>& names) {
  cluster::Devices devices;
  std::set<int> gpus;
  for (const std::string& text : names) {
    MUSTER_ASSIGN_OR_RETURN(const cluster::DeviceName name,
                            cluster::DeviceName::Parse(text));
    const int index = name.index.value_or(0);
    if (name.type == "GPU") {
      gpus.insert(index);
    } else {
      devices.cpus = std::max(
          devices.cpus, std::min(index, cluster::kMaxDevicesPerWorker - 1) + 1);
    }
  }
  devices.gpus.assign(gpus.begin(), gpus.end());
  return devices;
}

absl::Status CheckOptions(const StrategyOptions& options) {
  const auto invalid = [&](absl::string_view complaint) {
    return absl::InvalidArgumentError(absl::StrCat(
        "The arrangement \"", NameOf(options.arrangement), "\" ", complaint));
  };
  switch (options.arrangement) {
    case Arrangement::kTpu:
      return absl::UnimplementedError(
          "TPUs are not supported. For CPUs and GPUs, choose \"mirrored\" or "
          "\"multi_worker_mirrored\".");
    case Arrangement::kMultiWorkerMirrored:
      return absl::OkStatus();
    case Arrangement::kRemoteWorker:
      if (!options.address.empty()) return absl::OkStatus();
      return invalid("needs an address, in its options or in MUSTER_ADDRESS.");
    case Arrangement::kDefault:
      if (options.devices.empty()) break;
      return invalid(
          "takes no devices. Choose \"one_device\" or \"mirrored\".");
    case Arrangement::kOneDevice:
      if (options.devices.size() == 1) return absl::OkStatus();
      return invalid("needs exactly one device.");
    case Arrangement::kMirrored:
    case Arrangement::kCentralStorage:
      break;
    default:
      return invalid("does not exist.");
  }
  if (options.address.empty()) return absl::OkStatus();
  return invalid(
      "takes no address. Choose \"remote_worker\" or "
      "\"multi_worker_mirrored\".");
}

class Attacher {
 public:
  explicit Attacher(StrategyOptions options) : options_(std::move(options)) {
    placement().arrangement = options_.arrangement;
  }

  absl::StatusOr<Attachment> Attach() && {
    for (const auto step :
         {&Attacher::FillInOptions, &Attacher::FindDevicesWorker,
          &Attacher::StartDaemon, &Attacher::Survey, &Attacher::Connect,
          &Attacher::CompareWithLauncher, &Attacher::FormGroups,
          &Attacher::CountPipelines}) {
      MUSTER_RETURN_IF_ERROR((this->*step)());
    }
    return std::move(attachment_);
  }

 private:
  Placement& placement() { return attachment_.placement; }
  bool multi_worker() const {
    return options_.arrangement == Arrangement::kMultiWorkerMirrored;
  }
  bool remote() const {
    return options_.arrangement == Arrangement::kRemoteWorker;
  }

  absl::Status FillInOptions() {
    chose_address_ = !options_.address.empty();
    if ((multi_worker() || remote()) && options_.address.empty()) {
      options_.address = cluster::GetVariable("MUSTER_ADDRESS");
    }
    if (const std::string device = cluster::GetVariable("MUSTER_DEVICE");
        multi_worker() && options_.devices.empty() && !device.empty()) {
      options_.devices = {device};
    }
    MUSTER_ASSIGN_OR_RETURN(options_.timeout,
                            TimeoutOrDefault(options_.timeout));
    return CheckOptions(options_);
  }

  // A single device may be on any worker of the cluster that the address or the
  // environment describes. Without an address, the first worker is a daemon of
  // this process's own.
  absl::Status FindDevicesWorker() {
    if (options_.arrangement != Arrangement::kOneDevice)
      return absl::OkStatus();
    MUSTER_ASSIGN_OR_RETURN(
        const cluster::DeviceName name,
        cluster::DeviceName::Parse(options_.devices.front()));
    const cluster::Task wanted = {name.job.value_or("worker"),
                                  name.task.value_or(0)};
    if (options_.address.empty() ? wanted == cluster::Task{"worker", 0}
                                 : !name.job && !name.task)
      return absl::OkStatus();
    if (options_.address.empty())
      options_.address = cluster::GetVariable("MUSTER_ADDRESS");
    if (options_.address.empty()) {
      MUSTER_ASSIGN_OR_RETURN(
          const std::optional<HostDaemon> host,
          JoinHostDaemon(cluster::Environment::OfThisProcess(),
                         *options_.timeout));
      if (!host) return absl::OkStatus();
      options_.address = host->address;
    }
    MUSTER_ASSIGN_OR_RETURN(const v1::WorkerStatus status,
                            FindWorker(options_.address, *options_.timeout));
    for (const v1::WorkerStatus::Peer& peer : status.workers()) {
      if (peer.task() == wanted.ToString() && peer.task() != status.task())
        options_.address = peer.address();
    }
    return absl::OkStatus();
  }

  absl::Status StartDaemon() {
    if (!options_.address.empty()) return absl::OkStatus();
    if (multi_worker()) {
      const auto environment = cluster::Environment::OfThisProcess();
      MUSTER_ASSIGN_OR_RETURN(host_,
                              JoinHostDaemon(environment, *options_.timeout));
      if (host_) {
        options_.address = host_->address;
        chose_devices_ = !options_.devices.empty();
        if (!chose_devices_ && !host_->device.empty()) {
          options_.devices = {host_->device};
        }
        return absl::OkStatus();
      }
      MUSTER_ASSIGN_OR_RETURN(const std::string device,
                              LoneDevice(environment));
      if (options_.devices.empty()) options_.devices = {device};
    }
    if (options_.devices.empty()) options_.devices = {"cpu:0"};
    MUSTER_ASSIGN_OR_RETURN(const cluster::Devices devices,
                            DevicesFor(options_.devices));
    // The daemon would say the same, but only on stderr.
    absl::Status status =
        ParseSlots(options_.devices, {"worker", 0}, devices).status();
    if (!devices.gpus.empty()) status.Update(collectives::LoadCuda().status());
    if (!status.ok()) return status;
    MUSTER_ASSIGN_OR_RETURN(
        LocalCluster cluster,
        LocalCluster::Start({.named_devices = {devices.ToString()}}));
    options_.address = cluster.OptionsFor(0).address;
    attachment_.own_cluster = std::move(cluster);
    return absl::OkStatus();
  }

  absl::Status Survey() {
    MUSTER_ASSIGN_OR_RETURN(const v1::WorkerStatus status,
                            FindWorker(options_.address, *options_.timeout));
    if (remote() && status.workers_size() > 1) {
      return absl::InvalidArgumentError(absl::StrCat(
          "The daemon at ", options_.address, " is one of ",
          status.workers_size(),
          " workers. Choose \"multi_worker_mirrored\" for those."));
    }
    ClusterResolver& resolver = placement().resolver;
    for (const v1::WorkerStatus::Peer& peer : status.workers()) {
      MUSTER_ASSIGN_OR_RETURN(const cluster::Task task,
                              cluster::Task::Parse(peer.task()));
      resolver.spec[task.job].push_back(peer.address());
      if (peer.task() != status.task()) continue;
      placement().worker = task;
      resolver.task_type = task.job;
      resolver.task_index = task.index;
      resolver.master = peer.address();
    }
    std::vector<std::string> names;
    for (const v1::DeviceStatus& device : status.devices())
      names.push_back(device.name());
    MUSTER_ASSIGN_OR_RETURN(const cluster::Devices devices, DevicesFor(names));
    resolver.num_accelerators = static_cast<int>(devices.gpus.size());

    MUSTER_ASSIGN_OR_RETURN(
        used_, ParseSlots(options_.devices, placement().worker, devices));
    return absl::OkStatus();
  }

  // Whether other processes have replicas in its job.
  bool shares_cluster() const {
    return multi_worker() && !attachment_.own_cluster;
  }

  absl::Status Connect() {
    ConnectOptions common = {.address = options_.address,
                             .timeout = options_.timeout,
                             .shared_memory = !remote()};
    if (!shares_cluster()) {
      common.job = attachment_.own_cluster ? "strategy" : NewJobName();
      common.size = static_cast<int>(used_.size());
    }
    return MakeGroups(used_.size(), attachment_.connections, [&](size_t i) {
      ConnectOptions options = common;
      options.device = absl::StrCat(used_[i]);
      return Group::Connect(options);
    });
  }

  absl::Status CompareWithLauncher() {
    const Group& first = attachment_.connections.front();
    if (multi_worker() && !chose_address_) {
      WarnIfAlone(cluster::Environment::OfThisProcess(), first.size());
    }
    if (!host_) return absl::OkStatus();
    if (!chose_devices_) host_->WarnIfRenumbered(first.rank(), first.size());
    return host_->CheckSize(first.size());
  }

  absl::Status FormGroups() {
    std::vector<Group>& connections = attachment_.connections;
    std::vector<Group>& control = attachment_.control;
    const std::vector<int> ranks = Range(connections.front().size());
    absl::Status status = MakeGroups(used_.size(), control, [&](size_t i) {
      return connections[i].Subgroup(ranks, {.name = "strategy"}, CallSite());
    });
    if (!status.ok()) return status;
    for (const Group& group : control) {
      placement().ranks.push_back(group.rank());
      placement().devices.push_back(group.device());
    }
    placement().resolver.is_chief = control.front().rank() == 0;
    return MakeGroups(control.size(), attachment_.work,
                      [&](size_t i) { return MakeWorkGroup(control[i]); });
  }

  // Each process's first replica stands for it.
  absl::Status CountPipelines() {
    const std::vector<int> first = {placement().ranks.front()};
    std::vector<Future<Tensor>> futures;
    for (Group& group : attachment_.control) {
      futures.push_back(group.AllGatherAsync(
          TensorView(first).Slice(0, 0, futures.empty() ? 1 : 0),
          {.name = "pipelines"}, CallSite()));
    }
    MUSTER_ASSIGN_OR_RETURN(const Tensor all, futures.front().Get());
    const absl::Span<const int> firsts = all.values<int>();
    placement().input = {
        .pipeline_id = static_cast<int>(
            std::find(firsts.begin(), firsts.end(), first[0]) - firsts.begin()),
        .num_pipelines = static_cast<int>(firsts.size()),
        .num_replicas = attachment_.control.front().size()};
    return absl::OkStatus();
  }

  StrategyOptions options_;
  std::optional<HostDaemon> host_;
  bool chose_address_ = false;
  bool chose_devices_ = false;
  // Slots, in rising order.
  std::vector<int> used_;
  Attachment attachment_;
};

}  // namespace

absl::StatusOr<Attachment> Attach(const StrategyOptions& options) {
  return Attacher(options).Attach();
}

absl::StatusOr<Group> MakeWorkGroup(Group& control) {
  return control.Subgroup(Range(control.size()), {.name = "replicas"},
                          CallSite());
}

}  // namespace muster::client
