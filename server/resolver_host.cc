#include "server/resolver_host.h"

#include <optional>

#include "server/resolver_codec.h"

namespace muster::server {

ResolverHost::ResolverHost(EventLoop& loop, const cluster::ClusterSpec& spec,
                           uint64_t incarnation)
    : loop_(loop),
      spec_(spec),
      resolver_(spec, incarnation, *this),
      doorstep_(spec, kResolverIndex,
                [this](const Greeting& greeting, Stream& stream) {
                  return Admit(greeting, stream);
                }) {
  for (int worker = 0; std::cmp_less(worker, spec.workers.size()); ++worker) {
    links_.emplace_back(loop, spec,
                        Greeting{kResolverIndex, worker, incarnation},
                        EventsOf(worker));
  }
}

Link::Events ResolverHost::EventsOf(int worker) {
  return {.up = [] {},  // A worker counts as connected from its first report.
          .message =
              [this, worker](const collectives::Bytes& message) {
                std::optional<cluster::Report> report =
                    DecodeReport(message, worker, spec_);
                if (!report) return false;
                resolver_.OnReport(worker, *std::move(report), loop_.now());
                return true;
              },
          .down =
              [this, worker](absl::string_view /*refusal*/) {
                resolver_.OnDisconnect(worker, loop_.now());
              }};
}

absl::Status ResolverHost::Admit(const Greeting& greeting, Stream& stream) {
  if (greeting.from == kResolverIndex) {
    return absl::FailedPreconditionError("Only workers may register.");
  }
  Link& link = links_[greeting.from];
  if (link.up()) {
    if (link.incarnation() > greeting.incarnation) {
      return RefuseOldIncarnation(spec_, greeting.from);
    }
    link.Reset();
    resolver_.OnDisconnect(greeting.from, loop_.now());
  }
  link.Adopt(std::move(stream), greeting.incarnation);
  return absl::OkStatus();
}

void ResolverHost::SendView(int worker,
                            std::shared_ptr<const cluster::View> view) {
  links_[worker].Send(EncodeView(*view));
}

void ResolverHost::SendStanding(int worker, const cluster::Standing& standing) {
  links_[worker].Send(EncodeStanding(standing));
}

}  // namespace muster::server
