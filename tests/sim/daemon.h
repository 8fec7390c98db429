// A simulated musterd: the production Node and Resolver, driven as
// server/peer/mesh.cc, resolver_host.cc, elector.cc and daemon.cc drive them.
// Change it when those change. A run owns it, and keeps it after its death.

#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "cluster/resolver/election.h"
#include "cluster/resolver/resolver.h"
#include "server/worker/network.h"
#include "server/worker/node.h"
#include "tests/sim/audit.h"
#include "tests/sim/etcd.h"
#include "tests/sim/scenario.h"
#include "tests/sim/timeline.h"
#include "tests/sim/wire.h"

namespace muster::sim {

// By job.
using Audits = std::deque<Audit>;

class Daemon final : public Station,
                     private server::Network,
                     private cluster::Resolver::Outbox,
                     private cluster::Election::Host {
 public:
  Daemon(const Scenario& scenario, Wire& wire, Etcd& etcd, Audits& audits,
         int host, uint64_t incarnation);

  // Has the worker move what data it can, soon. Call it after any event.
  void Wake();
  void Thaw();
  void Crash();
  // Says goodbye, and exits once the other workers have heard it.
  void Stop();

  int host() const { return host_; }
  server::Node& node() { return *node_; }
  Process& process() override { return process_; }
  bool stopping() const { return process_.alive && stop_by_.has_value(); }

 private:
  bool Admit(const Hello& hello, Socket& socket) override;
  void OnUp(Link& link) override;
  void OnMessage(Link& link, Message message) override;
  void OnDown(Link& link) override;

  void Send(collectives::WorkerId id, collectives::Frame frame) override;
  void Log(absl::string_view message) override;
  void ResetLinks(int worker) override;
  void DialData(int worker) override;
  void DropWaiting(int worker, uint64_t job) override;
  void SendReport(const cluster::Report& report) override;
  void ResetResolverLink() override { to_resolver_->Reset(); }

  void Announce(int worker, cluster::Announcement news) override;
  void Disconnect(int worker) override { from_resolver_[worker].Reset(); }

  void Ask(const cluster::StoreRequest& request) override;
  cluster::Resolver& Lead(const cluster::StoreRequest::Views& stored) override;
  void StepDown() override;
  void Follow(int worker) override;

  cluster::Resolver& StartResolver(uint64_t incarnation);
  bool is_lazy() const { return node_->self().dials_lazily; }
  absl::Time now() const { return timeline_.now(); }
  Audit& AuditOf(const cluster::View& view);
  void OnView(const cluster::View& sent);
  void Tick();
  void KeepTicking();
  void Turn();
  void Lose(int worker);

  const Scenario& scenario_;
  Wire& wire_;
  Etcd& etcd_;
  Timeline& timeline_;
  Audits& audits_;
  const int host_;
  Process process_;

  std::optional<server::Node> node_;
  std::optional<Link> to_resolver_;
  // By worker.
  std::deque<Link> data_;
  std::deque<Link> control_;

  std::optional<cluster::Election> election_;
  std::optional<cluster::Resolver> resolver_;
  std::deque<Link> from_resolver_;  // By worker.

  bool awake_ = false;
  std::optional<absl::Time> stop_by_;
};

}  // namespace muster::sim
