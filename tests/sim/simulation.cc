#include "tests/sim/simulation.h"

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

#include "tests/sim/daemon.h"
#include "tests/sim/replica.h"
#include "tests/sim/timeline.h"
#include "tests/sim/wire.h"

namespace muster::sim {
namespace {

using Kind = Fault::Kind;

// Far more than replicas take to give up.
constexpr absl::Duration kHorizon = absl::Minutes(5);

class Simulation {
 public:
  Simulation(const Scenario& scenario, std::ostream* trace)
      : scenario_(scenario),
        timeline_(scenario.seed, scenario.latency, trace),
        wire_(timeline_, scenario.hosts(), scenario.lag,
              [this](int64_t count) { OnArrival(count); }),
        etcd_(scenario, wire_),
        hosts_(scenario.hosts()) {
    for (int job = 0; job < scenario.jobs(); ++job)
      audits_.emplace_back(scenario, timeline_);
  }

  Findings Run();

 private:
  // What runs there now, or ran there last.
  struct Host {
    Daemon* daemon = nullptr;
    std::vector<Replica*> replicas;  // By slot.
  };

  // The run does not end before it, unless it is infinitely far off.
  void Plan(absl::Duration delay, Action action);
  void StartDaemon(int host);
  void RestartDaemon(int host);
  void StartReplica(int host, int device);
  void RestartReplica(Replica& old, Daemon& daemon, int device);
  bool IsBusy();
  // The first job's that has any.
  const std::string& Violation() const;

  void OnArrival(int64_t count);
  // Each returns false if the victim is not there to be struck.
  bool Strike(const Fault& fault);
  bool StrikeReplica(const Fault& fault);
  bool StrikeDaemon(const Fault& fault);
  bool Stall(const Fault& fault);
  void Cut(const Fault& fault, int change);

  const Scenario& scenario_;
  Timeline timeline_;
  Audits audits_;
  Wire wire_;
  Etcd etcd_;
  std::deque<Daemon> daemons_;
  std::deque<Replica> replicas_;
  std::vector<Host> hosts_;
  int planned_ = 0;
};

Findings Simulation::Run() {
  for (int host = 0; host < scenario_.hosts(); ++host) {
    Plan(timeline_.random().UpTo(scenario_.stagger),
         [this, host] { StartDaemon(host); });
  }
  const absl::Time horizon = timeline_.now() + kHorizon;
  while (Violation().empty() && IsBusy()) {
    // Looking for the end costs more than an event does.
    const absl::Time next_look = timeline_.now() + server::kTick;
    while (Violation().empty() && timeline_.now() < next_look &&
           timeline_.Step()) {
    }
    if (timeline_.now() > horizon)
      audits_[0].Violate("Hang: the run does not end");
  }
  for (Audit& audit : audits_) audit.OnEnd();
  return {Violation(), wire_.arrivals(), audits_[0].tally()};
}

const std::string& Simulation::Violation() const {
  for (const Audit& audit : audits_) {
    if (!audit.violation().empty()) return audit.violation();
  }
  return audits_[0].violation();
}

bool Simulation::IsBusy() {
  return planned_ > 0 ||
         std::any_of(replicas_.begin(), replicas_.end(),
                     [](const Replica& replica) { return replica.busy(); }) ||
         std::any_of(daemons_.begin(), daemons_.end(),
                     [](const Daemon& daemon) { return daemon.stopping(); });
}

void Simulation::Plan(absl::Duration delay, Action action) {
  if (delay == absl::InfiniteDuration()) return;
  ++planned_;
  timeline_.After(delay, nullptr, [this, action = std::move(action)] {
    --planned_;
    action();
  });
}

void Simulation::StartDaemon(int host) {
  hosts_[host].daemon =
      &daemons_.emplace_back(scenario_, wire_, etcd_, audits_, host,
                             (daemons_.size() + 1) * 1'000'000);
  if (host == scenario_.workers()) return etcd_.OnRestart();
  hosts_[host].replicas.resize(static_cast<size_t>(scenario_.devices[host]) *
                               scenario_.jobs());
  for (int device = 0; device < std::ssize(hosts_[host].replicas); ++device) {
    StartReplica(host, device);
  }
}

void Simulation::StartReplica(int host, int device) {
  Host& here = hosts_[host];
  const auto stop_after_last = [this, &here] {
    if (!std::all_of(here.replicas.begin(), here.replicas.end(),
                     [](const Replica* replica) { return replica->left(); })) {
      return;
    }
    // Or it is killed with its container, which has nothing left to run.
    if (!scenario_.fragile || timeline_.random().OneIn(2))
      return here.daemon->Stop();
    Plan(absl::Seconds(1), [this, daemon = here.daemon] {
      timeline_.Trace("h", daemon->host(), " is killed");
      daemon->Crash();
      wire_.Retry();
    });
  };
  here.replicas[device] = &replicas_.emplace_back(
      scenario_, timeline_, audits_[device / scenario_.devices[host]],
      *here.daemon, device, stop_after_last);
}

void Simulation::RestartReplica(Replica& old, Daemon& daemon, int device) {
  if (!daemon.process().alive) return;
  if (!old.busy()) return StartReplica(daemon.host(), device);
  // The device is taken until the daemon has seen the old one die.
  Plan(scenario_.latency + server::kTick / 10,
       [this, &old, &daemon, device] { RestartReplica(old, daemon, device); });
}

void Simulation::RestartDaemon(int host) {
  Daemon& old = *hosts_[host].daemon;
  if (!old.process().alive) return StartDaemon(host);
  // Its port is taken until it has exited.
  Plan(server::kTick, [this, host, &old] {
    if (hosts_[host].daemon == &old) RestartDaemon(host);
  });
}

void Simulation::OnArrival(int64_t count) {
  for (const Fault& fault : scenario_.faults) {
    if (fault.at_message != count) continue;
    const auto strike = [this, &fault] {
      if (!Strike(fault)) return;
      timeline_.Trace("FAULT ", ToString(fault));
      // Another job's replica is no excuse for anything.
      for (int job = 0; job < scenario_.jobs(); ++job) {
        if (!fault.hits_replica() || job == fault.job)
          audits_[job].OnFault(fault);
      }
    };
    fault.delay > absl::ZeroDuration() ? Plan(fault.delay, strike) : strike();
  }
}

bool Simulation::Strike(const Fault& fault) {
  if (fault.hits_replica()) return StrikeReplica(fault);
  if (fault.kind == Kind::kReset) return wire_.Reset(fault.host, fault.other);
  if (fault.kind == Kind::kStall) return Stall(fault);
  if (!fault.cuts()) return StrikeDaemon(fault);
  Cut(fault, 1);
  Plan(fault.lasts, [this, &fault] { Cut(fault, -1); });
  return true;
}

bool Simulation::StrikeReplica(const Fault& fault) {
  Daemon* daemon = hosts_[fault.host].daemon;
  if (daemon == nullptr) return false;
  const int slot = scenario_.SlotOf(fault.job, fault.host, fault.device);
  Replica& replica = *hosts_[fault.host].replicas[slot];
  if (!replica.process().alive) return false;
  audits_[fault.job].Suspect(replica.pid());
  if (fault.kind == Kind::kAbort) {
    replica.Abort();
  } else if (fault.kind == Kind::kCrashReplica) {
    fault.orderly ? replica.Leave() : replica.Crash();
    Plan(fault.lasts, [this, &replica, daemon, slot] {
      RestartReplica(replica, *daemon, slot);
    });
  } else {
    ++replica.process().freezes;
    Plan(fault.lasts, [this, &replica] { timeline_.Thaw(replica.process()); });
  }
  return true;
}

bool Simulation::StrikeDaemon(const Fault& fault) {
  Daemon* daemon = hosts_[fault.host].daemon;
  if (daemon == nullptr || !daemon->process().alive) return false;
  const std::vector<Replica*>& replicas = hosts_[fault.host].replicas;
  if (fault.kind == Kind::kStopDaemon && !replicas.empty()) {
    // It stops after its last replica, which must not be awaiting a restart.
    if (!std::all_of(replicas.begin(), replicas.end(), [](Replica* replica) {
          return replica->process().alive;
        })) {
      return false;
    }
    for (Replica* replica : replicas) replica->Leave();
    Plan(fault.lasts, [this, host = fault.host] { RestartDaemon(host); });
  } else if (fault.ends_daemon()) {
    daemon->Crash();
    for (Replica* replica : replicas) replica->process().alive = false;
    wire_.Retry();
    Plan(fault.lasts, [this, host = fault.host] { RestartDaemon(host); });
  } else {
    ++daemon->process().freezes;
    Plan(fault.lasts, [this, daemon] {
      timeline_.Trace("h", daemon->host(), " thaws");
      daemon->Thaw();
      wire_.Retry();
    });
  }
  return true;
}

bool Simulation::Stall(const Fault& fault) {
  Socket* socket = wire_.PickConnection(fault.host, fault.other);
  if (socket == nullptr) return false;
  const auto hold = [socket, both = timeline_.random().OneIn(2)](int change) {
    socket->stalls += change;
    if (both) socket->peer->stalls += change;
  };
  hold(1);
  Plan(fault.lasts, [this, hold] {
    hold(-1);
    wire_.Retry();
  });
  return true;
}

void Simulation::Cut(const Fault& fault, int change) {
  for (int from = 0; from < scenario_.hosts(); ++from) {
    for (int to = 0; to < scenario_.hosts(); ++to) {
      if (fault.Cuts(from, to)) wire_.Cut(from, to, change);
    }
  }
  if (change > 0) return;
  timeline_.Trace("the cut at h", fault.host, " is repaired");
  wire_.Retry();
}

}  // namespace

Findings Simulate(const Scenario& scenario, std::ostream* trace) {
  return Simulation(scenario, trace).Run();
}

}  // namespace muster::sim
