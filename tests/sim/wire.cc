#include "tests/sim/wire.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"

namespace muster::sim {
namespace {

namespace c = collectives;

constexpr absl::Duration kLeastBackoff = absl::Milliseconds(20);
constexpr absl::Duration kMostBackoff = absl::Milliseconds(400);
constexpr absl::Duration kDialTimeout = absl::Seconds(8);

// A message, for the trace.
struct Describer {
  std::string operator()(const Hello& hello) const {
    static constexpr std::array kNames = {"data", "control", "resolver",
                                          "resolver"};
    return absl::StrCat("hello ", kNames[static_cast<int>(hello.channel)]);
  }
  std::string operator()(const Hangup& /*hangup*/) const { return "hangup"; }
  std::string operator()(const cluster::Report& report) const {
    std::string text = "report";
    for (const cluster::Report::Replica& replica : report.replicas) {
      absl::StrAppend(&text, " r", replica.member.pid,
                      replica.waiting ? " waits" : "");
    }
    return text;
  }
  std::string operator()(
      const std::shared_ptr<const cluster::View>& view) const {
    return absl::StrCat("view ", view->epoch, " ", view->job);
  }
  std::string operator()(const cluster::ClusterStatus& /*status*/) const {
    return "status";
  }
  std::string operator()(const cluster::Rejection& rejection) const {
    return absl::StrCat("rejection: ", rejection.error.message());
  }
  std::string operator()(const cluster::Announcement& news) const {
    return std::visit(*this, news);
  }
  std::string operator()(const c::Frame& frame) const {
    return absl::StrCat("epoch ", frame.epoch, " ",
                        std::visit(*this, frame.body));
  }

  std::string operator()(const c::Heartbeat& /*beat*/) const {
    return "heartbeat";
  }
  std::string operator()(const c::Row& row) const {
    return "row of " + c::Title(*row.descriptors.front(), row.instance);
  }
  std::string operator()(const c::Relay& relay) const {
    const c::JoinedRows& first = relay.calls.front();
    return absl::StrCat("relay of ", relay.calls.size(), " from ",
                        c::Title(*first.kinds.front(), first.instance));
  }
  std::string operator()(const c::Segment& segment) const {
    return absl::StrCat("segment of stripe ", segment.stripe, " block ",
                        segment.block);
  }
  std::string operator()(const c::Credit& grant) const {
    return absl::StrCat("credit to ", grant.limit);
  }
  std::string operator()(const c::NextKeyed& /*launch*/) const {
    return "next keyed";
  }
  std::string operator()(const c::SendRequest& /*send_request*/) const {
    return "send request";
  }
  std::string operator()(const c::SendAck& /*receipt*/) const {
    return "send ack";
  }
  std::string operator()(const c::Departure& /*gone*/) const {
    return "departure";
  }
  std::string operator()(const c::Goodbye& /*bye*/) const { return "goodbye"; }
  std::string operator()(const c::Heard& /*heard*/) const { return "heard"; }
  std::string operator()(const c::Break& /*broke*/) const { return "break"; }
  std::string operator()(const c::Refusal& /*refused*/) const {
    return "refusal";
  }
  std::string operator()(const c::StallQuery& /*asked*/) const {
    return "stall query";
  }
  std::string operator()(const c::StallReport& /*said*/) const {
    return "stall report";
  }
  template <typename Body>
  std::string operator()(const Body& /*body*/) const {
    return "frame";
  }
};

}  // namespace

Wire::Wire(Timeline& timeline, int hosts, absl::Duration lag,
           std::function<void(int64_t)> on_arrival)
    : timeline_(timeline),
      lag_(lag),
      on_arrival_(std::move(on_arrival)),
      stations_(hosts),
      cuts_(hosts, std::vector<int>(hosts)) {}

Socket& Wire::Dial(int from, int to) {
  Socket& near = sockets_.emplace_back(Socket{.host = from});
  near.peer = &sockets_.emplace_back(Socket{.host = to, .peer = &near});
  return near;
}

void Wire::Write(Socket& socket, Message message) {
  socket.outgoing.push_back(std::move(message));
  Transmit(socket);
}

void Wire::Close(Socket& socket) {
  socket.link = nullptr;
  socket.closed = true;
  HangUp(socket);
}

void Wire::Carry(int from, int to, Action arrive) {
  timeline_.Soon(nullptr, [this, from, to, arrive = std::move(arrive)] {
    if (cuts_[from][to] > 0 || IsFrozen(to)) {
      held_.emplace_back([=, this] { Carry(from, to, arrive); });
      return;
    }
    arrive();
    CountAsArrival();
  });
}

void Wire::HangUp(Socket& socket) {
  socket.outgoing.resize(socket.in_transit ? 1 : 0);
  Write(socket, Hangup{});
}

Socket* Wire::PickConnection(int host, int other) {
  std::vector<Socket*> open;
  for (Socket& socket : sockets_) {
    if (socket.host == host && socket.peer->host == other &&
        socket.link != nullptr && socket.peer->link != nullptr) {
      open.push_back(&socket);
    }
  }
  return open.empty() ? nullptr : open[timeline_.random().Below(open.size())];
}

bool Wire::Reset(int host, int other) {
  Socket* chosen = PickConnection(host, other);
  if (chosen == nullptr) return false;
  HangUp(*chosen);
  HangUp(*chosen->peer);
  return true;
}

void Wire::Retry() {
  for (Action& action : std::exchange(held_, {})) {
    timeline_.Soon(nullptr, std::move(action));
  }
}

Station* Wire::StationAt(int host) const {
  Station* station = stations_[host];
  return station != nullptr && station->process().alive ? station : nullptr;
}

bool Wire::IsFrozen(int host) const {
  return StationAt(host) != nullptr && StationAt(host)->process().frozen();
}

void Wire::Transmit(Socket& socket) {
  if (socket.in_transit || socket.outgoing.empty()) return;
  if (!socket.closed && IsFrozen(socket.host)) {
    held_.emplace_back([this, &socket] { Transmit(socket); });
    return;
  }
  socket.in_transit = true;
  absl::Duration delay = timeline_.Delay();
  const auto* frame = std::get_if<c::Frame>(&socket.outgoing.front());
  if ((frame == nullptr || frame->on_control_link()) &&
      timeline_.random().OneIn(6)) {
    delay += timeline_.random().UpTo(lag_);
  }
  timeline_.After(delay, nullptr, [this, &socket] { Arrive(socket); });
}

void Wire::Arrive(Socket& from) {
  Socket& to = *from.peer;
  if (from.stalls > 0 || cuts_[from.host][to.host] > 0 ||
      (!to.closed && IsFrozen(to.host))) {
    held_.emplace_back([this, &from] { Arrive(from); });
    return;
  }
  Message message = std::move(from.outgoing.front());
  from.outgoing.pop_front();
  from.in_transit = false;
  Transmit(from);
  if (to.closed) return;

  ++arrivals_;
  if (timeline_.tracing()) {
    timeline_.Trace("h", from.host, " > h", to.host, " #", arrivals_, " ",
                    std::visit(Describer(), message));
  }
  if (to.link != nullptr) {
    to.link->Receive(std::move(message));
  } else if (StationAt(to.host) == nullptr ||
             !StationAt(to.host)->Admit(std::get<Hello>(message), to)) {
    Close(to);
  }
  on_arrival_(arrivals_);
}

void Link::Adopt(Socket& socket, const Hello& other) {
  Open(socket);
  GoUp(other);
}

void Link::Redial(int peer) {
  Reset();
  peer_ = peer;
  dials_ = true;
  next_attempt_ = absl::InfinitePast();
  Tick();
}

void Link::Open(Socket& socket) {
  socket_ = &socket;
  socket.link = this;
  ++self_.attempt;
  wire_.Write(socket, self_);
}

void Link::Close() {
  if (socket_ != nullptr) wire_.Close(*std::exchange(socket_, nullptr));
}

void Link::GoUp(const Hello& other) {
  up_ = true;
  other_ = other;
  backoff_ = absl::ZeroDuration();
  for (Message& message : std::exchange(waiting_, {})) Send(std::move(message));
  station_.OnUp(*this);
}

void Link::Send(Message message) {
  if (up_) {
    wire_.Write(*socket_, std::move(message));
  } else {
    waiting_.push_back(std::move(message));
  }
}

void Link::DropWaiting(uint64_t job) {
  std::erase_if(waiting_, [job](const Message& message) {
    return std::get<c::Frame>(message).job == job;
  });
}

void Link::Reset() {
  Close();
  up_ = false;
  waiting_.clear();
  next_attempt_ = wire_.timeline().now() + kLeastBackoff;
}

void Link::Tick(bool may_be_frozen) {
  if (dials_ && socket_ != nullptr && !up_ && may_be_frozen)
    next_attempt_ = wire_.timeline().now() + kDialTimeout;
  if (!dials_ || up_ || !is_wanted_ || wire_.timeline().now() < next_attempt_)
    return;
  if (socket_ != nullptr) return FailDial();
  next_attempt_ = wire_.timeline().now() + kDialTimeout;
  Open(wire_.Dial(self_.from, peer_));
}

void Link::Receive(Message message) {
  if (const auto* hello = std::get_if<Hello>(&message)) {
    GoUp(*hello);
  } else if (!std::holds_alternative<Hangup>(message)) {
    station_.OnMessage(*this, std::move(message));
  } else if (up_) {
    Reset();
    station_.OnDown(*this);
  } else {
    FailDial();
  }
}

void Link::FailDial() {
  Close();
  backoff_ = std::clamp(2 * backoff_, kLeastBackoff, kMostBackoff);
  next_attempt_ = wire_.timeline().now() + backoff_;
}

}  // namespace muster::sim
