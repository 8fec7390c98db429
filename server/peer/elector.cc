#include "server/peer/elector.h"

#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"
#include "server/loop/log.h"

namespace muster::server {

// It owns itself, since gRPC may end it after the elector has gone.
class Elector::PendingCall final : public EventLoop::Operation {
 public:
  PendingCall(Elector& owner, const cluster::StoreRequest& request)
      : owner_(&owner),
        kind_(request.kind),
        call_(owner.members_[owner.current_].Start(
            owner.codec_.Encode(request), request.timeout(),
            owner.loop_.queue(), static_cast<EventLoop::Operation*>(this))) {}

  void Abandon() {
    owner_ = nullptr;
    call_->Cancel();
  }

 private:
  void Complete(bool /*ok*/) override {
    const std::unique_ptr<PendingCall> self(this);
    if (owner_ != nullptr) owner_->OnReply(kind_, call_->TakeReply());
  }

  Elector* owner_;
  const cluster::StoreRequest::Kind kind_;
  const std::unique_ptr<cluster::EtcdCall> call_;
};

Elector::Elector(EventLoop& loop, std::vector<cluster::EtcdConnection> members,
                 Node& node, Mesh& mesh, std::optional<ResolverHost>& resolver)
    : loop_(loop),
      node_(node),
      mesh_(mesh),
      resolver_(resolver),
      members_(std::move(members)),
      current_(node.self().index % members_.size()),
      codec_(node.self().spec, mesh.contact(), node.self().incarnation),
      election_(node.self().spec, node.self().index, node.self().incarnation,
                *this) {}

Elector::~Elector() {
  if (pending_ != nullptr) pending_->Abandon();
}

void Elector::Tick() {
  election_.Tick(loop_.now(), node_.resolver().is_served());
  node_.resolver().SetOwnStoreFault(election_.fault());
}

void Elector::Ask(const cluster::StoreRequest& request) {
  pending_ = new PendingCall(*this, request);
}

void Elector::OnReply(cluster::StoreRequest::Kind kind,
                      const absl::StatusOr<std::string>& bytes) {
  pending_ = nullptr;
  const absl::StatusOr<cluster::StoreReply> reply =
      bytes.ok() ? codec_.Decode(kind, *bytes, holder_) : bytes.status();
  if (reply.ok()) {
    if (std::exchange(failures_, 0) >= members_.size())
      LogInfo("etcd answers again.");
    return election_.OnReply(reply);
  }
  members_[current_].Reset();
  current_ = (current_ + 1) % members_.size();
  election_.OnReply(absl::UnavailableError(collectives::Printable(
      reply.status().message(), collectives::kMaxReasonBytes)));
  if (++failures_ == members_.size() && !election_.fault().empty())
    LogError(election_.fault() + ". Until it does, no epoch can begin.");
}

cluster::Resolver& Elector::Lead(const cluster::StoreRequest::Views& stored) {
  cluster::Resolver& resolver =
      resolver_
          .emplace(loop_, node_.self().spec, absl::ToUnixMicros(absl::Now()))
          .resolver();
  resolver.UseStore(election_, stored);
  return resolver;
}

void Elector::StepDown() {
  LogInfo("This worker no longer has the resolver.");
  resolver_.reset();
}

void Elector::Follow(int worker) {
  LogInfo(absl::StrCat("The resolver is in ",
                       node_.self().spec.workers[worker].task.ToString(), "."));
  node_.resolver().OnElected(worker);
  mesh_.Follow(holder_);
}

}  // namespace muster::server
