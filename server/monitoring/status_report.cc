#include "server/monitoring/status_report.h"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "cluster/spec/device.h"
#include "cluster/spec/environment.h"
#include "cluster/spec/release.h"
#include "collectives/group/replica_calls.h"
#include "server/codec/call_codec.h"

namespace muster::server {
namespace {

constexpr int kMostPendingCalls = 100;
constexpr size_t kUsualRecentCalls = 256;
// With more jobs, each has fewer recent calls in a status.
constexpr size_t kJobsInFull = 4;

void DescribeInputs(const collectives::InputsSummary& inputs, v1::Inputs& out) {
  Encode(inputs.first, *out.mutable_first());
  out.set_count(inputs.count);
}

void DescribeMadeCall(const collectives::MadeCall& call, absl::Time now,
                      v1::MemberCall& out) {
  out.set_collective(std::string(TraitsOf(call.summary.collective()).name));
  out.set_title(call.summary.Title());
  out.set_group(call.group);
  out.set_site(call.summary.site().ToString());
  out.set_started_seconds_ago(absl::ToDoubleSeconds(now - call.started));
}

void DescribeMember(const Job& job, collectives::WorldRank rank, absl::Time now,
                    v1::DeviceStatus& out) {
  const auto groups = job.groups()->All();
  const std::vector<collectives::OpenCall> open = OpenCallsOf(rank, groups);
  const auto last = LastCallsOf(rank, groups, open, job.recorder());
  if (!last.empty())
    DescribeMadeCall(last.back(), now, *out.mutable_last_call());
  if (open.empty()) return;
  const auto awaited = std::ranges::find_if(open, [](const auto& call) {
    return call.participant().buffers->Awaited();
  });
  DescribeMadeCall((awaited == open.end() ? open.front() : *awaited).AsMade(),
                   now, *out.mutable_current_call());
  out.mutable_current_call()->set_awaited(awaited != open.end());
}

void DescribeDevices(const Node& node, const Job* only, absl::Time now,
                     v1::WorkerStatus& status) {
  const cluster::Devices& devices = node.self().devices;
  for (int device = 0; device < devices.size(); ++device) {
    v1::DeviceStatus& out = *status.add_devices();
    out.set_name(cluster::FullDeviceName(node.self().task(), device,
                                         devices.GpuAt(device)));
    const auto& replica = node.devices()[device];
    if (!replica || (only != nullptr && only != &node.JobOf(device))) continue;
    const Job& job = node.JobOf(device);
    out.set_job(job.name());
    out.set_member(replica->state.member.name);
    out.set_host(replica->state.member.host);
    out.set_pid(replica->state.member.pid);
    if (replica->rank.ok()) out.set_rank(*replica->rank);
    out.set_state(replica->state.waiting ? v1::DeviceStatus::WAITING
                  : replica->rank.ok()   ? v1::DeviceStatus::MEMBER
                                         : v1::DeviceStatus::LEFT_OUT);
    if (replica->rank.ok() && job.groups() != nullptr)
      DescribeMember(job, collectives::WorldRank{*replica->rank}, now, out);
  }
}

void DescribePending(const collectives::GroupView& view,
                     const collectives::Call& call, absl::Time now,
                     v1::PendingCall& pending) {
  const collectives::Descriptor& any = call.AnyDescriptor(view);
  pending.set_title(Title(any, call.instance));
  pending.set_collective(std::string(any.traits().name));
  pending.set_number(call.instance.number);
  if (call.instance.key) pending.set_key(*call.instance.key);
  std::map<absl::string_view, v1::PendingCall::Callers*> by_site;
  for (int rank = 0; rank < view.size(); ++rank) {
    if (call.partner && call.Concerns(rank)) pending.add_concerns(rank);
    if (call.table[rank] == nullptr) continue;
    pending.add_arrived(rank);
    const collectives::Descriptor& descriptor = *call.table[rank];
    if (view.IsLocal(rank)) {
      DescribeInputs(collectives::InputsSummary(descriptor.inputs),
                     (*pending.mutable_inputs())[rank]);
    }
    // A matched Send stands in for its Recv, if that is on another worker.
    if (!descriptor.site.known() || (call.partner && !view.IsLocal(rank)))
      continue;
    v1::PendingCall::Callers*& callers = by_site[descriptor.site.text()];
    if (callers == nullptr) {
      callers = pending.add_callers();
      callers->set_site(descriptor.site.ToString());
    }
    callers->add_ranks(rank);
  }
  pending.set_waited_seconds(absl::ToDoubleSeconds(call.Waited(now)));
  pending.set_moving(call.missing_rows == 0);
  pending.set_engine(static_cast<v1::Engine>(call.engine));
}

void DescribeGroup(const collectives::GroupState& state, absl::Time now,
                   v1::GroupStatus& group) {
  const collectives::GroupView& view = state.view();
  group.set_name(view.name);
  group.set_key(view.key);
  group.set_epoch(view.epoch);
  for (const auto& member : view.members) {
    group.add_members(member.label);
    group.add_world_ranks(ToInt(member.world_rank));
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
    if (group.pending_size() < kMostPendingCalls)
      DescribePending(view, call, now, *group.add_pending());
  }
}

void DescribeStall(const FailureDetector& peers,
                   const FailureDetector::Stall& stall,
                   v1::WorkerStatus::Stall& out) {
  out.set_control(stall.control);
  out.set_seconds_ago(absl::ToDoubleSeconds(peers.AgeOf(stall)));
  out.set_in_this_epoch(peers.IsRecent(stall));
}

void DescribeCall(const collectives::FlightRecorder::Entry& entry,
                  absl::Time now, v1::RecentCall& call) {
  call.set_group(entry.group);
  call.set_epoch(entry.epoch);
  call.set_rank(entry.rank);
  call.set_world_rank(ToInt(entry.world_rank));
  call.set_title(entry.summary.Title());
  call.set_site(entry.summary.site().ToString());
  DescribeInputs(entry.inputs, *call.mutable_inputs());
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

void DescribeGroups(const Job& job, absl::Time now, v1::WorkerStatus& status) {
  if (job.groups() == nullptr) return;
  const int world = status.groups_size();
  for (const collectives::GroupState* group : job.groups()->All()) {
    v1::GroupStatus& added = *status.add_groups();
    added.set_job(job.name());
    DescribeGroup(*group, now, added);
  }
  status.mutable_groups(world)->set_joiners(
      job.membership().join_status().joiners);
}

// The last `most` of each job, and of those that have ended, oldest first.
void DescribeRecentCalls(const std::vector<const Job*>& jobs,
                         const Node::EndedCalls& ended, size_t most,
                         absl::Time now, v1::WorkerStatus& status) {
  std::vector<
      std::pair<const std::string*, const collectives::FlightRecorder::Entry*>>
      calls;
  for (size_t i = ended.size() - std::min(ended.size(), most); i < ended.size();
       ++i)
    calls.emplace_back(&ended[i].first, &ended[i].second);
  for (const Job* job : jobs) {
    const auto& entries = job->recorder().entries();
    for (size_t i = entries.size() - std::min(entries.size(), most);
         i < entries.size(); ++i)
      calls.emplace_back(&job->name(), &entries[i]);
  }
  std::ranges::stable_sort(calls, {},
                           [](const auto& call) { return call.second->ended; });
  for (const auto& [job, entry] : calls) {
    v1::RecentCall& added = *status.add_recent_calls();
    added.set_job(*job);
    DescribeCall(*entry, now, added);
  }
}

}  // namespace

v1::WorkerStatus DescribeDaemon(const cluster::ClusterSpec& spec,
                                uint64_t incarnation,
                                const std::string& socket) {
  v1::WorkerStatus status;
  status.set_cluster(spec.name);
  status.set_version(std::string(cluster::Release()));
  status.set_host(cluster::HostName());
  status.set_pid(getpid());
  status.set_incarnation(incarnation);
  status.set_socket(socket);
  if (spec.resolver) status.set_resolver_address(spec.resolver->ToString());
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
    const cluster::Census::Worker& worker = resolver.census().workers[index];
    status.mutable_workers(index)->set_connected(worker.connected);
    status.mutable_workers(index)->set_devices(worker.devices.size());
  }
}

void DescribeWorker(const Node& node, const Traffic& traffic, absl::Time now,
                    v1::WorkerStatus& status, const v1::StatusRequest& request,
                    const Job* only) {
  status.set_task(node.self().task().ToString());
  status.set_resolver_address(node.resolver().address());
  status.set_resolver_connected(node.resolver().connected());
  status.set_frames_sent(traffic.frames);
  status.set_tensor_bytes_sent(traffic.tensor_bytes);
  for (int index = 0; index < status.workers_size(); ++index) {
    v1::WorkerStatus::Peer& peer = *status.mutable_workers(index);
    const bool is_self = index == node.self().index;
    peer.set_connected(is_self || node.peers().connected(index));
    if (const auto& stall = node.peers().last_stall(index)) {
      DescribeStall(node.peers(), *stall, *peer.mutable_stall());
    }
    peer.set_devices(is_self ? node.self().devices.size()
                             : node.resolver().device_counts()[index]);
  }
  if (const cluster::View* view = node.last_view(); view && only == nullptr) {
    status.mutable_last_epoch()->set_run(view->run);
    status.mutable_last_epoch()->set_epoch(view->epoch);
    status.mutable_last_epoch()->set_size(
        static_cast<int>(view->members.size()));
  }
  DescribeDevices(node, only, now, status);
  std::vector<const Job*> jobs;
  for (const auto& [id, job] : node.jobs()) {
    if (only != nullptr && only != &job) continue;
    jobs.push_back(&job);
    DescribeGroups(job, now, status);
  }
  const size_t most = request.all_recent_calls()
                          ? collectives::FlightRecorder::kCapacity
                          : kUsualRecentCalls;
  const Node::EndedCalls none;
  DescribeRecentCalls(jobs, only != nullptr ? none : node.ended_calls(),
                      most * kJobsInFull / std::max(jobs.size(), kJobsInFull),
                      now, status);
}

}  // namespace muster::server
