#include "server/peer/resolver_host.h"

#include <functional>
#include <optional>
#include <vector>

#include "server/codec/resolver_codec.h"
#include "server/worker/network.h"

namespace muster::server {

ResolverHost::ResolverHost(EventLoop& loop, const cluster::ClusterSpec& spec,
                           uint64_t incarnation)
    : loop_(loop),
      spec_(spec),
      resolver_(spec, incarnation, *this),
      contacts_(static_cast<int>(spec.workers.size())),
      acceptor_(spec, kResolverIndex,
                std::bind_front(&ResolverHost::Admit, this)) {
  for (int worker = 0; std::cmp_less(worker, spec.workers.size()); ++worker) {
    links_.emplace_back(loop, spec, Hello{kResolverIndex, worker, incarnation},
                        EventsOf(worker));
  }
}

void ResolverHost::Tick() {
  resolver_.Tick(loop_.now());
  for (int worker = 0; std::cmp_less(worker, links_.size()); ++worker) {
    SendContacts(worker);
  }
}

Link::Events ResolverHost::EventsOf(int worker) {
  return {.up = [] {},  // A worker counts as connected from its first report.
          .message =
              [this, worker](const collectives::Bytes& message) {
                std::optional<cluster::Report> report =
                    DecodeReport(message, worker, spec_);
                if (!report) return OnContact(worker, message);
                resolver_.OnReport(worker, *std::move(report), loop_.now());
                return true;
              },
          .down =
              [this, worker](absl::string_view /*refusal*/) {
                resolver_.OnDisconnect(worker, loop_.now());
              }};
}

absl::Status ResolverHost::Admit(const Hello& hello, Stream& stream) {
  if (hello.from == kResolverIndex) {
    return absl::FailedPreconditionError("Only workers may register.");
  }
  Link& link = links_[hello.from];
  if (link.up()) {
    if (link.incarnation() > hello.incarnation) {
      return RefuseOldIncarnation(spec_, hello.from);
    }
    link.Reset();
    resolver_.OnDisconnect(hello.from, loop_.now());
  }
  link.Adopt(std::move(stream), hello);
  return absl::OkStatus();
}

bool ResolverHost::OnContact(int worker, const collectives::Bytes& message) {
  std::vector<Contact> contacts =
      DecodeContacts(message, static_cast<int>(links_.size()));
  if (contacts.size() != 1 || contacts[0].worker != worker) return false;
  contacts_.Add(std::move(contacts[0]));
  SendContacts(worker);
  return true;
}

void ResolverHost::SendContacts(int worker) {
  if (!links_[worker].up()) return;
  const std::vector<Contact> news = contacts_.TakeNews(worker);
  if (!news.empty()) links_[worker].Send(EncodeContacts(news));
}

void ResolverHost::Announce(int worker, cluster::Announcement news) {
  SendContacts(worker);
  links_[worker].Send(EncodeAnnouncement(news));
}

}  // namespace muster::server
