#include "server/codec/resolver_codec.h"

#include <memory>
#include <utility>
#include <variant>

#include "muster/v1/resolver.pb.h"
#include "server/codec/call_codec.h"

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
  message.set_name(member.name);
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
                     : std::nullopt,
          .name = message.name()};
}

void Encode(const cluster::View& view, v1::View& message) {
  message.set_group_key(view.group_key);
  message.set_epoch(view.epoch);
  for (const auto& member : view.members)
    Encode(member, *message.add_members());
  message.set_committed(view.committed);
  message.set_segment_bytes(view.tuning.segment_bytes);
  message.set_inline_bytes(view.tuning.inline_bytes);
  message.set_fan_out(view.tuning.fan_out);
  message.set_job(view.job);
  message.set_run(view.run);
  message.set_size(view.size);
  message.set_min_size(view.min_size);
}

std::shared_ptr<const cluster::View> Decode(const v1::View& message) {
  auto view = std::make_shared<cluster::View>();
  view->group_key = message.group_key();
  view->epoch = message.epoch();
  for (const auto& member : message.members()) {
    view->members.push_back(Decode(member));
  }
  view->committed = message.committed();
  view->tuning = {message.segment_bytes(), message.inline_bytes(),
                  message.fan_out()};
  view->job = message.job();
  view->run = message.run();
  view->size = message.size();
  view->min_size = message.min_size();
  return view;
}

void Encode(const cluster::Terms& terms, v1::Terms& message) {
  message.set_size(terms.size);
  message.set_min_size(terms.min_size);
  if (terms.rank) message.set_rank(*terms.rank);
  message.set_are_launchers(terms.are_launchers);
}

cluster::Terms Decode(const v1::Terms& message) {
  return {message.size(), message.min_size(),
          message.has_rank() ? std::optional(message.rank()) : std::nullopt,
          message.are_launchers()};
}

void Encode(const cluster::JoinStatus& status, v1::JoinStatus& message) {
  message.set_job(status.job);
  message.set_joiners(status.joiners);
  message.set_missing(status.missing);
  message.mutable_missing_ranks()->Add(status.missing_ranks.begin(),
                                       status.missing_ranks.end());
  for (const cluster::PendingGroup& group : status.pending_groups) {
    v1::PendingGroup& entry = *message.add_pending_groups();
    entry.set_key(group.key);
    entry.mutable_ranks()->Add(group.ranks.begin(), group.ranks.end());
    entry.mutable_sizes()->Add(group.sizes.begin(), group.sizes.end());
  }
  message.set_group_key(status.group_key);
}

std::optional<cluster::JoinStatus> Decode(const v1::JoinStatus& message) {
  cluster::JoinStatus status{.job = message.job(),
                             .joiners = message.joiners(),
                             .missing = message.missing(),
                             .missing_ranks = {message.missing_ranks().begin(),
                                               message.missing_ranks().end()},
                             .group_key = message.group_key()};
  for (const v1::PendingGroup& entry : message.pending_groups()) {
    if (entry.ranks().empty() || entry.ranks_size() != entry.sizes_size())
      return std::nullopt;
    status.pending_groups.push_back(
        {entry.key(),
         {entry.ranks().begin(), entry.ranks().end()},
         {entry.sizes().begin(), entry.sizes().end()}});
  }
  return status;
}

}  // namespace

std::string EncodeView(const cluster::View& view) {
  v1::View message;
  Encode(view, message);
  return message.SerializeAsString();
}

std::shared_ptr<const cluster::View> DecodeView(
    const std::string& bytes, const cluster::ClusterSpec& spec) {
  v1::View message;
  if (!message.ParseFromString(bytes)) return nullptr;
  std::shared_ptr<const cluster::View> view = Decode(message);
  return Validate(*view, spec).ok() ? view : nullptr;
}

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
    entry.set_job(replica.job);
    Encode(replica.terms, *entry.mutable_terms());
    entry.mutable_excluded()->Add(replica.excluded.begin(),
                                  replica.excluded.end());
    entry.set_run(replica.run);
  }
  out.mutable_known_devices()->Add(report.known_devices.begin(),
                                   report.known_devices.end());
  for (const auto& view : report.views) Encode(*view, *out.add_views());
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
      .devices = {in.cpus(), {in.gpus().begin(), in.gpus().end()}},
      .known_devices = {in.known_devices().begin(), in.known_devices().end()}};
  for (const v1::Report::Replica& entry : in.replicas()) {
    report.replicas.push_back(
        {Decode(entry.member()),
         entry.waiting(),
         entry.min_size(),
         entry.epoch(),
         entry.committed(),
         {},
         entry.job(),
         Decode(entry.terms()),
         {entry.excluded().begin(), entry.excluded().end()},
         entry.run()});
    for (const v1::JoinRequest& join_request : entry.join_requests()) {
      report.replicas.back().join_requests.push_back(
          {join_request.key(), join_request.size()});
    }
  }
  for (const v1::View& view : in.views()) report.views.push_back(Decode(view));
  if (!Validate(report, worker, spec).ok()) return std::nullopt;
  return report;
}

WireMessage EncodeAnnouncement(const cluster::Announcement& news) {
  v1::ResolverMessage message;
  if (const auto* status = std::get_if<cluster::ClusterStatus>(&news)) {
    v1::ClusterStatus& out = *message.mutable_status();
    out.mutable_devices()->Add(status->devices.begin(), status->devices.end());
    for (const cluster::JoinStatus& job : status->jobs)
      Encode(job, *out.add_jobs());
    out.set_store_fault(status->store_fault);
  } else if (const auto* rejection = std::get_if<cluster::Rejection>(&news)) {
    Encode(rejection->member, *message.mutable_rejection()->mutable_member());
    Encode(rejection->error, *message.mutable_rejection()->mutable_error());
  } else {
    Encode(*std::get<0>(news), *message.mutable_view());
  }
  return Serialize(message);
}

std::optional<cluster::Announcement> DecodeAnnouncement(
    const collectives::Bytes& wire, const cluster::ClusterSpec& spec) {
  v1::ResolverMessage message;
  if (!Parse(wire, wire.size(), message)) return std::nullopt;
  if (message.has_view()) {
    std::shared_ptr<const cluster::View> view = Decode(message.view());
    if (!Validate(*view, spec).ok()) return std::nullopt;
    return view;
  }
  if (message.has_rejection()) {
    return cluster::Rejection{Decode(message.rejection().member()),
                              Decode(message.rejection().error())};
  }
  const v1::ClusterStatus& in = message.status();
  if (std::cmp_not_equal(in.devices_size(), spec.workers.size()))
    return std::nullopt;
  cluster::ClusterStatus status{
      .devices = {in.devices().begin(), in.devices().end()},
      .store_fault = in.store_fault()};
  for (const v1::JoinStatus& entry : in.jobs()) {
    std::optional<cluster::JoinStatus> job = Decode(entry);
    if (!job) return std::nullopt;
    status.jobs.push_back(*std::move(job));
  }
  return status;
}

}  // namespace muster::server
