#include "server/codec/resolver_codec.h"

#include <utility>

#include "muster/v1/resolver.pb.h"

namespace muster::server {
namespace {

void Encode(const cluster::Member& member, v1::Member& message) {
  message.set_worker(member.worker);
  message.set_worker_incarnation(member.worker_incarnation);
  message.set_device(member.device);
  message.set_incarnation(member.incarnation);
  message.set_ticket(member.ticket);
  message.set_host(member.host);
  message.set_pid(member.pid);
  if (!member.gpu) return;
  message.mutable_gpu()->set_index(member.gpu->index);
  message.mutable_gpu()->set_identity(member.gpu->identity);
  message.mutable_gpu()->set_nccl_version(member.gpu->nccl_version);
}

cluster::Member Decode(const v1::Member& message) {
  const v1::Member::Gpu& gpu = message.gpu();
  return {.worker = message.worker(),
          .worker_incarnation = message.worker_incarnation(),
          .device = message.device(),
          .incarnation = message.incarnation(),
          .ticket = message.ticket(),
          .host = message.host(),
          .pid = message.pid(),
          .gpu = message.has_gpu()
                     ? std::optional(cluster::GpuInfo{
                           gpu.index(), gpu.identity(), gpu.nccl_version()})
                     : std::nullopt};
}

void Encode(const cluster::View& view, v1::View& message) {
  message.set_group_key(view.group_key);
  message.set_epoch(view.epoch);
  for (const auto& member : view.members)
    Encode(member, *message.add_members());
  message.set_committed(view.committed);
  message.set_segment_bytes(view.tuning.segment_bytes);
  message.set_inline_bytes(view.tuning.inline_bytes);
}

std::shared_ptr<const cluster::View> Decode(const v1::View& message) {
  auto view = std::make_shared<cluster::View>();
  view->group_key = message.group_key();
  view->epoch = message.epoch();
  for (const auto& member : message.members()) {
    view->members.push_back(Decode(member));
  }
  view->committed = message.committed();
  view->tuning = {message.segment_bytes(), message.inline_bytes()};
  return view;
}

}  // namespace

WireMessage EncodeReport(const cluster::Report& report) {
  v1::WorkerMessage message;
  v1::Report& out = *message.mutable_report();
  out.set_cpus(report.devices.cpus);
  out.mutable_gpus()->Add(report.devices.gpus.begin(),
                          report.devices.gpus.end());
  for (const cluster::Report::Replica& replica : report.replicas) {
    v1::Report::Replica& entry = *out.add_replicas();
    Encode(replica.member, *entry.mutable_member());
    entry.set_waiting(replica.waiting);
    entry.set_min_size(replica.min_size);
    entry.set_epoch(replica.epoch);
    entry.set_committed(replica.committed);
    for (const cluster::JoinRequest& join_request : replica.join_requests) {
      v1::JoinRequest& encoded = *entry.add_join_requests();
      encoded.set_key(join_request.key);
      encoded.set_size(join_request.size);
    }
  }
  if (report.view) Encode(*report.view, *out.mutable_view());
  return Serialize(message);
}

std::optional<cluster::Report> DecodeReport(const collectives::Bytes& wire,
                                            int worker,
                                            const cluster::ClusterSpec& spec) {
  v1::WorkerMessage message;
  if (!Parse(wire, wire.size(), message) || !message.has_report()) {
    return std::nullopt;
  }
  const v1::Report& in = message.report();
  cluster::Report report{
      .devices = {in.cpus(), {in.gpus().begin(), in.gpus().end()}}};
  for (const v1::Report::Replica& entry : in.replicas()) {
    report.replicas.push_back({Decode(entry.member()), entry.waiting(),
                               entry.min_size(), entry.epoch(),
                               entry.committed()});
    for (const v1::JoinRequest& join_request : entry.join_requests()) {
      report.replicas.back().join_requests.push_back(
          {join_request.key(), join_request.size()});
    }
  }
  if (in.has_view()) report.view = Decode(in.view());
  if (!Validate(report, worker, spec).ok()) return std::nullopt;
  return report;
}

WireMessage EncodeView(const cluster::View& view) {
  v1::ResolverMessage message;
  Encode(view, *message.mutable_view());
  return Serialize(message);
}

WireMessage EncodeJoinStatus(const cluster::JoinStatus& join_status) {
  v1::ResolverMessage message;
  v1::JoinStatus& out = *message.mutable_join_status();
  out.mutable_devices()->Add(join_status.devices.begin(),
                             join_status.devices.end());
  out.set_joiners(join_status.joiners);
  out.set_missing(join_status.missing);
  out.mutable_missing_ranks()->Add(join_status.missing_ranks.begin(),
                                   join_status.missing_ranks.end());
  for (const cluster::PendingGroup& pending_group :
       join_status.pending_groups) {
    v1::PendingGroup& entry = *out.add_pending_groups();
    entry.set_key(pending_group.key);
    entry.mutable_ranks()->Add(pending_group.ranks.begin(),
                               pending_group.ranks.end());
    entry.mutable_sizes()->Add(pending_group.sizes.begin(),
                               pending_group.sizes.end());
  }
  out.set_group_key(join_status.group_key);
  return Serialize(message);
}

std::optional<Announcement> DecodeAnnouncement(
    const collectives::Bytes& wire, const cluster::ClusterSpec& spec) {
  v1::ResolverMessage message;
  if (!Parse(wire, wire.size(), message)) return std::nullopt;
  if (message.has_view()) {
    std::shared_ptr<const cluster::View> view = Decode(message.view());
    if (!Validate(*view, spec).ok()) return std::nullopt;
    return view;
  }
  const v1::JoinStatus& in = message.join_status();
  if (std::cmp_not_equal(in.devices_size(), spec.workers.size())) {
    return std::nullopt;
  }
  cluster::JoinStatus join_status{
      .devices = {in.devices().begin(), in.devices().end()},
      .joiners = in.joiners(),
      .missing = in.missing(),
      .missing_ranks = {in.missing_ranks().begin(), in.missing_ranks().end()},
      .group_key = in.group_key()};
  for (const v1::PendingGroup& entry : in.pending_groups()) {
    if (entry.ranks().empty() || entry.ranks_size() != entry.sizes_size())
      return std::nullopt;
    join_status.pending_groups.push_back(
        {entry.key(),
         {entry.ranks().begin(), entry.ranks().end()},
         {entry.sizes().begin(), entry.sizes().end()}});
  }
  return join_status;
}

}  // namespace muster::server
