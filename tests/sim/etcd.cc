#include "tests/sim/etcd.h"

#include <memory>
#include <utility>

namespace muster::sim {

void Etcd::Ask(int worker, uint64_t incarnation, Process& asker,
               cluster::StoreRequest request, Answer answer) {
  const auto once = [&asker,
                     pending = std::make_shared<Answer>(std::move(answer))](
                        const absl::StatusOr<cluster::StoreReply>& reply) {
    if (asker.alive && *pending) std::exchange(*pending, nullptr)(reply);
  };
  wire_.timeline().After(request.timeout(), &asker, [once] {
    once(absl::DeadlineExceededError("no answer in time"));
  });
  const int own = scenario_.resolver_host();
  wire_.Carry(worker, own, [=, this, request = std::move(request)] {
    absl::StatusOr<cluster::StoreReply> reply =
        absl::UnavailableError("Connection refused");
    if (wire_.IsUp(own)) reply = Serve(worker, incarnation, request);
    wire_.Carry(own, worker, [once, reply] { once(reply); });
  });
}

void Etcd::OnRestart() {
  for (auto& [lease, expiry] : leases_) expiry = Expiry();
}

cluster::StoreReply Etcd::Serve(int worker, uint64_t incarnation,
                                const cluster::StoreRequest& request) {
  using Asked = cluster::StoreRequest::Kind;
  if (request.kind == Asked::kRevoke) leases_.erase(request.lease);
  std::erase_if(leases_, [this](const auto& entry) {
    return entry.second <= wire_.timeline().now();
  });
  if (!leases_.contains(office_lease_)) office_.reset();

  cluster::StoreReply reply;
  const bool has_lease = leases_.contains(request.lease);
  if (request.kind == Asked::kGrant) reply.lease = ++revision_;
  if (request.kind == Asked::kRenew && has_lease) reply.lease = request.lease;
  if (reply.lease != 0) leases_[reply.lease] = Expiry();

  reply.is_written = request.kind == Asked::kWrite && has_lease &&
                     request.revision == (office_ ? office_->revision : 0);
  if (reply.is_written) {
    wire_.timeline().Trace("etcd takes a write of h", worker);
    if (!office_) {
      office_ = {worker, incarnation, ++revision_};
      if (!scenario_.tap.etcd_forgets) reply.views = views_;
    }
    office_->revision = ++revision_;
    office_lease_ = request.lease;
    for (const auto& [job, view] : request.views) views_[job] = view;
    std::erase_if(views_, [](const auto& entry) { return !entry.second; });
  }
  reply.office = office_;
  return reply;
}

}  // namespace muster::sim
