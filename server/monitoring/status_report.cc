#include "server/monitoring/status_report.h"

#include <unistd.h>

#include <algorithm>

#include "cluster/spec/device.h"
#include "cluster/spec/environment.h"
#include "server/codec/call_codec.h"

namespace muster::server {
namespace {

constexpr int kMostPendingCalls = 100;
constexpr size_t kUsualRecentCalls = 256;

void DescribeDevices(const Worker& worker, v1::WorkerStatus& status) {
  const cluster::Devices& devices = worker.self().devices;
  for (int device = 0; device < devices.size(); ++device) {
    v1::DeviceStatus& out = *status.add_devices();
    out.set_name(cluster::FullDeviceName(worker.self().task(), device,
                                         devices.GpuAt(device)));
    const auto& replica = worker.membership().replicas()[device];
    if (!replica) continue;
    out.set_host(replica->state.member.host);
    out.set_pid(replica->state.member.pid);
    if (replica->rank.ok()) out.set_rank(*replica->rank);
    out.set_state(replica->state.waiting ? v1::DeviceStatus::WAITING
                  : replica->rank.ok()   ? v1::DeviceStatus::MEMBER
                                         : v1::DeviceStatus::LEFT_OUT);
  }
}

void DescribeGroup(const collectives::GroupState& state, absl::Time now,
                   v1::GroupStatus& group) {
  const collectives::GroupView& view = state.view();
  group.set_name(view.name);
  group.set_key(view.key);
  group.set_epoch(view.epoch);
  for (const auto& member : view.members) {
    group.add_members(member.label);
    group.add_member_workers(ToInt(view.workers[member.worker].id));
    if (member.gpu) group.set_why_not_nccl(view.why_not_nccl);
  }
  for (const int rank : view.RanksOn(view.self)) group.add_local_ranks(rank);
  group.set_cpu_calls(state.completed(collectives::EngineKind::kCpu));
  group.set_nccl_calls(state.completed(collectives::EngineKind::kNccl));
  group.set_delegate_calls(state.completed(collectives::EngineKind::kDelegate));
  if (!state.error().ok()) Encode(state.error(), *group.mutable_error());

  for (const collectives::Call& call : state.calls()) {
    // After a departure, the calls that have failed for it stay in the table.
    if (!state.error().ok() && call.Waited(now) == absl::ZeroDuration())
      continue;
    group.set_pending_count(group.pending_count() + 1);
    if (group.pending_size() == kMostPendingCalls) continue;
    v1::PendingCall& pending = *group.add_pending();
    pending.set_title(Title(call.AnyDescriptor(view), call.instance));
    pending.set_number(call.instance.number);
    if (call.instance.key) pending.set_key(*call.instance.key);
    for (int rank = 0; rank < view.size(); ++rank) {
      if (call.table[rank] != nullptr) pending.add_arrived(rank);
      if (call.partner && call.Concerns(rank)) pending.add_concerns(rank);
    }
    pending.set_waited_seconds(absl::ToDoubleSeconds(call.Waited(now)));
    pending.set_moving(call.missing_rows == 0);
    pending.set_engine(static_cast<v1::Engine>(call.engine));
  }
}

void DescribeStall(const FailureDetector& peers,
                   const FailureDetector::Stall& stall,
                   v1::WorkerStatus::Stall& out) {
  out.set_control(stall.control);
  out.set_seconds_ago(absl::ToDoubleSeconds(peers.AgeOf(stall)));
  out.set_in_this_epoch(stall.group_key == peers.group_key());
}

void DescribeCall(const collectives::FlightRecorder::Entry& entry,
                  absl::Time now, v1::RecentCall& call) {
  call.set_group(entry.group);
  call.set_epoch(entry.epoch);
  call.set_rank(entry.rank);
  call.set_title(entry.summary.ToString());
  call.set_started_seconds_ago(absl::ToDoubleSeconds(now - entry.started));
  call.set_seconds(absl::ToDoubleSeconds(entry.ended - entry.started));
  call.set_code(static_cast<int>(entry.code));
  call.set_engine(static_cast<v1::Engine>(entry.engine));
  call.set_bytes(entry.bytes);
  call.set_group_key(entry.group_key);
  call.set_number(entry.instance.number);
  if (entry.instance.key) call.set_key(*entry.instance.key);
  if (entry.engine != collectives::EngineKind::kNone) {
    call.set_roll_call_seconds(
        absl::ToDoubleSeconds(entry.agreed - entry.started));
  }
}

}  // namespace

v1::WorkerStatus DescribeDaemon(const cluster::ClusterSpec& spec,
                                uint64_t incarnation,
                                const std::string& socket) {
  v1::WorkerStatus status;
  status.set_cluster(spec.name);
  status.set_version(MUSTER_VERSION);
  status.set_host(cluster::HostName());
  status.set_pid(getpid());
  status.set_incarnation(incarnation);
  status.set_socket(socket);
  status.set_resolver_address(
      spec.resolver.value_or(spec.workers[0].address).ToString());
  for (const cluster::WorkerSpec& worker : spec.workers) {
    v1::WorkerStatus::Peer& peer = *status.add_workers();
    peer.set_task(worker.task.ToString());
    peer.set_address(worker.address.ToString());
  }
  return status;
}

void DescribeResolver(const cluster::Resolver& resolver,
                      v1::WorkerStatus& status) {
  status.set_task("resolver");
  status.set_resolver_connected(true);
  for (int index = 0; index < status.workers_size(); ++index) {
    status.mutable_workers(index)->set_connected(resolver.connected(index));
    status.mutable_workers(index)->set_devices(
        resolver.join_status().devices[index]);
  }
}

void DescribeWorker(const Worker& worker, const Traffic& traffic,
                    absl::Time now, v1::WorkerStatus& status,
                    const v1::StatusRequest& request) {
  status.set_task(worker.self().task().ToString());
  const cluster::JoinStatus& join_status = worker.membership().join_status();
  status.set_resolver_connected(worker.membership().resolver_connected());
  status.set_frames_sent(traffic.frames);
  status.set_tensor_bytes_sent(traffic.tensor_bytes);
  for (int index = 0; index < status.workers_size(); ++index) {
    v1::WorkerStatus::Peer& peer = *status.mutable_workers(index);
    const bool is_self = index == worker.self().index;
    peer.set_connected(is_self || worker.peers().connected(index));
    if (const auto& stall = worker.peers().last_stall(index)) {
      DescribeStall(worker.peers(), *stall, *peer.mutable_stall());
    }
    peer.set_devices(is_self ? worker.self().devices.size()
                     : join_status.devices.empty()
                         ? 0
                         : join_status.devices[index]);
  }
  DescribeDevices(worker, status);
  if (worker.groups() != nullptr) {
    worker.groups()->ForEach([&](const collectives::GroupState& state) {
      DescribeGroup(state, now, *status.add_groups());
    });
    status.mutable_groups(0)->set_joiners(join_status.joiners);
  }
  const auto& entries = worker.recorder().entries();
  const size_t count = request.all_recent_calls()
                           ? entries.size()
                           : std::min(entries.size(), kUsualRecentCalls);
  for (size_t i = entries.size() - count; i < entries.size(); ++i) {
    DescribeCall(entries[i], now, *status.add_recent_calls());
  }
}

}  // namespace muster::server
