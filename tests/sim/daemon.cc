#include "tests/sim/daemon.h"

#include <utility>
#include <variant>

namespace muster::sim {

Daemon::Daemon(const Scenario& scenario, Wire& wire, Audit& audit, int host,
               uint64_t incarnation)
    : scenario_(scenario),
      wire_(wire),
      timeline_(wire.timeline()),
      audit_(audit),
      host_(host) {
  const auto hello = [&](Channel channel) {
    return Hello{host, channel, incarnation};
  };
  if (host < scenario.workers()) {
    worker_.emplace(server::Identity{scenario.Spec(), host, incarnation,
                                     scenario.devices[host]},
                    static_cast<server::Network&>(*this));
    to_resolver_.emplace(wire, *this, hello(Channel::kToResolver),
                         scenario.resolver_host(), /*dials=*/true);
    for (int peer = 0; peer < scenario.workers(); ++peer) {
      data_.emplace_back(wire, *this, hello(Channel::kData), peer, peer < host);
      control_.emplace_back(wire, *this, hello(Channel::kControl), peer,
                            peer < host);
    }
    last_epoch_sent_.resize(scenario.workers());
  }
  if (host == scenario.resolver_host()) {
    resolver_.emplace(scenario.Spec(), incarnation,
                      static_cast<cluster::Resolver::Outbox&>(*this));
    for (int peer = 0; peer < scenario.workers(); ++peer) {
      from_resolver_.emplace_back(wire, *this, hello(Channel::kFromResolver),
                                  peer, /*dials=*/false);
    }
  }
  wire.Listen(host, *this);
  timeline_.Trace("h", host, " starts");
  KeepTicking();
}

void Daemon::KeepTicking() {
  Tick();
  timeline_.After(server::kTick + timeline_.Delay(), &process_,
                  [this] { KeepTicking(); });
}

void Daemon::Tick() {
  if (worker_) {
    worker_->Tick(now());
    to_resolver_->Tick();
    for (Link& link : data_) link.Tick();
    for (Link& link : control_) link.Tick();
    if (worker_->in_call() || stop_by_) Wake();
  }
  if (resolver_) resolver_->Tick(now());
}

void Daemon::Wake() {
  if (!worker_ || std::exchange(awake_, true)) return;
  timeline_.Soon(&process_, [this] { Turn(); });
}

void Daemon::Turn() {
  awake_ = false;
  if (worker_->Advance(now())) Wake();
  if (scenario_.fragile && !stop_by_) return wire_.CountAsArrival();
  if (!stop_by_ || (!worker_->MayExit() && now() < *stop_by_)) return;
  timeline_.Trace("h", host_, " exits");
  audit_.OnExit(host_, worker_->MayExit());
  Crash();
}

void Daemon::Thaw() {
  timeline_.Thaw(process_);
  if (process_.alive && !process_.frozen()) Tick();
}

void Daemon::Crash() {
  process_.alive = false;
  if (to_resolver_) to_resolver_->Reset();
  for (std::deque<Link>* links : {&data_, &control_, &from_resolver_}) {
    for (Link& link : *links) link.Reset();
  }
}

void Daemon::Stop() {
  stop_by_ = now() + server::kGoodbyeTimeout;
  worker_->SayGoodbye();
  Wake();
}

bool Daemon::Admit(const Hello& hello, Socket& socket) {
  const auto is_newer = [&](const Link& link) {
    return link.up() && link.incarnation() > hello.incarnation;
  };
  if (hello.channel == Channel::kToResolver) {
    Link& link = from_resolver_[hello.from];
    if (is_newer(link)) return false;
    if (link.up()) {
      link.Reset();
      resolver_->OnDisconnect(hello.from, now());
    }
    link.Adopt(socket, hello.incarnation);
    return true;
  }
  if (is_newer(data_[hello.from]) || is_newer(control_[hello.from])) {
    return false;
  }
  Link& link = (hello.channel == Channel::kData ? data_ : control_)[hello.from];
  if (link.up()) Lose(hello.from);
  link.Adopt(socket, hello.incarnation);
  return true;
}

void Daemon::OnUp(Link& link) {
  if (link.channel() == Channel::kFromResolver) return;
  if (link.channel() == Channel::kToResolver) return worker_->OnResolverUp();
  const int peer = link.peer();
  if (!data_[peer].up() || !control_[peer].up()) return;
  if (data_[peer].incarnation() != control_[peer].incarnation()) {
    return Lose(peer);
  }
  audit_.OnLinked(host_, peer);
  worker_->OnLinksUp(peer, link.incarnation());
}

void Daemon::OnMessage(Link& link, Message message) {
  const Tap& tap = scenario_.tap;
  if (auto* frame = std::get_if<collectives::Frame>(&message)) {
    const cluster::View* view = worker_->membership().view().get();
    if (tap.frame && !tap.frame(link.peer(), view, *frame)) return;
    worker_->OnFrame(link.peer(), link.incarnation(), std::move(*frame), now());
  } else if (auto* report = std::get_if<cluster::Report>(&message)) {
    audit_.ExpectOk(Validate(*report, link.peer(), audit_.spec()));
    resolver_->OnReport(link.peer(), std::move(*report), now());
  } else if (auto* join_status = std::get_if<cluster::JoinStatus>(&message)) {
    worker_->OnJoinStatus(std::move(*join_status), now());
  } else {
    auto view = std::make_shared<cluster::View>(
        *std::get<std::shared_ptr<const cluster::View>>(message));
    audit_.ExpectOk(Validate(*view, audit_.spec()));
    if (tap.view) tap.view(host_, *view);
    audit_.OnGrant(view);
    worker_->OnView(std::move(view), now());
  }
  Wake();
}

void Daemon::OnDown(Link& link) {
  if (link.channel() == Channel::kFromResolver) {
    resolver_->OnDisconnect(link.peer(), now());
  } else if (link.channel() == Channel::kToResolver) {
    worker_->OnResolverDown();
  } else {
    if (!data_[link.peer()].up() && !control_[link.peer()].up()) {
      audit_.OnHalfLinkDown(link.peer());
    }
    Lose(link.peer());
  }
}

void Daemon::Lose(int worker) {
  ResetLinks(worker);
  worker_->OnLinksDown(worker, now());
  Wake();
}

void Daemon::Send(collectives::WorkerId id, collectives::Frame frame) {
  const int worker = ToInt(id);
  if (std::exchange(last_epoch_sent_[worker], frame.epoch) != frame.epoch) {
    data_[worker].DropWaiting();
    control_[worker].DropWaiting();
  }
  Link& link = (frame.urgent() ? control_ : data_)[worker];
  link.Send(std::move(frame));
}

void Daemon::Log(absl::string_view message) {
  timeline_.Trace("h", host_, " logs: ", message);
}

void Daemon::ResetLinks(int worker) {
  data_[worker].Reset();
  control_[worker].Reset();
}

void Daemon::SendReport(const cluster::Report& report) {
  to_resolver_->Send(report);
}

void Daemon::SendView(int worker, std::shared_ptr<const cluster::View> view) {
  audit_.OnGrant(view);
  from_resolver_[worker].Send(std::move(view));
}

void Daemon::SendJoinStatus(int worker,
                            const cluster::JoinStatus& join_status) {
  from_resolver_[worker].Send(join_status);
}

}  // namespace muster::sim
