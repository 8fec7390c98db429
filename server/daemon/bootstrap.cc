#include "server/daemon/bootstrap.h"

#include <utility>

#include "cluster/resolver/view.h"

namespace muster::server {

Bootstrap::Bootstrap(EventLoop& loop, const DaemonConfig& config, Events events)
    : loop_(loop), config_(config), events_(std::move(events)) {
  cluster::Enrollment own = *config.launch->enrollment;
  const Contact& contact = config.contact;
  if (contact.exclusive) own.address.host = contact.addresses[0].host;
  if (own.first_rank == 0)
    server_.emplace(cluster::Registry(own, config.launch->consecutive));
  if (!contact.exclusive) own.address.host.clear();
  client_.emplace(
      loop, config.credentials,
      server_ ? config.OwnAddress() : config.spec.workers[0].address, own,
      EnrollmentClient::Events{
          .waiting =
              [this](const std::string& why) {
                events_.waiting(awaited_ = why);
              },
          .listed = std::bind_front(&Bootstrap::OnListed, this)});
}

void Bootstrap::Accept(Stream stream) {
  if (server_) return server_->Accept(std::move(stream));
  stream.Finish(NotTheFirstDaemon());
}

void Bootstrap::Tick() {
  client_->Tick();
  if (server_)
    server_->Tick(loop_.now(), cluster::HeartbeatInterval(config_.spec));
}

void Bootstrap::OnListed(const std::vector<cluster::Address>& addresses,
                         int self) const {
  std::vector<cluster::WorkerSpec> workers;
  workers.reserve(addresses.size());
  for (const cluster::Address& address : addresses) {
    workers.push_back({{"worker", static_cast<int>(workers.size())}, address});
  }
  events_.listed(std::move(workers), self);
}

absl::Status NotTheFirstDaemon() {
  return absl::FailedPreconditionError(
      "This daemon is not that of a launcher's rank 0.");
}

}  // namespace muster::server
