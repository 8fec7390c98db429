// The simulated network, and the links that daemons keep over it.
//
// A connection carries one message at a time in each direction. The others wait
// at the sender, and are lost if it closes its end or crashes. A message that
// meets a cut or a frozen receiver waits, as under TCP. A run owns the wire.

#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <utility>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "cluster/resolver/view.h"
#include "collectives/engine/frame.h"
#include "tests/sim/timeline.h"

namespace muster::sim {

enum class Channel : uint8_t { kData, kControl, kToResolver, kFromResolver };

struct Hello {
  int from = 0;  // A host.
  Channel channel = Channel::kData;
  uint64_t incarnation = 0;
  int64_t round = 0;
  int64_t attempt = 0;
};
struct Hangup {};
using Message = std::variant<Hello, Hangup, collectives::Frame, cluster::Report,
                             cluster::Announcement>;

class Link;

// One end of a connection.
struct Socket {
  int host = 0;
  Socket* peer = nullptr;
  Link* link = nullptr;  // Null before it is accepted, and once it is closed.
  bool closed = false;
  int stalls = 0;  // While there are any, nothing that it sends arrives.
  bool in_transit = false;  // Whether the first of `outgoing` is.
  std::list<Message> outgoing;
};

// A daemon, as the network sees it.
class Station {
 public:
  virtual ~Station() = default;
  virtual Process& process() = 0;
  // Has a link adopt the socket, or returns false to refuse it.
  virtual bool Admit(const Hello& hello, Socket& socket) = 0;
  virtual void OnUp(Link& link) = 0;
  virtual void OnMessage(Link& link, Message message) = 0;
  virtual void OnDown(Link& link) = 0;
};

class Wire {
 public:
  // `on_arrival` gets the number of messages that have arrived, after each.
  Wire(Timeline& timeline, int hosts, absl::Duration lag,
       std::function<void(int64_t)> on_arrival);

  // Makes the station the one that answers at `host`.
  void Listen(int host, Station& station) { stations_[host] = &station; }
  Socket& Dial(int from, int to);
  void Write(Socket& socket, Message message);
  void Close(Socket& socket);
  // Runs `arrive` as one message outside any connection would arrive.
  void Carry(int from, int to, Action arrive);
  bool IsUp(int host) const { return StationAt(host) != nullptr; }

  // Loses what is queued on one connection between the hosts, and tells both
  // ends that it has closed. Returns whether there was one.
  bool Reset(int host, int other);
  // The host's end of one open connection between the two, if there is one.
  Socket* PickConnection(int host, int other);
  // Adds one cut in one direction, or with -1 repairs one.
  void Cut(int from, int to, int change) { cuts_[from][to] += change; }
  // Call it after a repair, a thaw or a crash.
  void Retry();

  // Has something that is no message count as one.
  void CountAsArrival() { on_arrival_(++arrivals_); }

  Timeline& timeline() const { return timeline_; }
  int64_t arrivals() const { return arrivals_; }

 private:
  // Null if nothing runs there.
  Station* StationAt(int host) const;
  bool IsFrozen(int host) const;
  void HangUp(Socket& socket);
  void Transmit(Socket& socket);
  void Arrive(Socket& from);

  Timeline& timeline_;
  const absl::Duration lag_;
  const std::function<void(int64_t)> on_arrival_;
  std::vector<Station*> stations_;
  std::vector<std::vector<int>> cuts_;
  std::deque<Socket> sockets_;
  std::vector<Action> held_;
  int64_t arrivals_ = 0;
};

// What server::Link does, with the same delays. A station owns it.
class Link {
 public:
  Link(Wire& wire, Station& station, Hello self, int peer, bool dials)
      : wire_(wire),
        station_(station),
        self_(self),
        peer_(peer),
        dials_(dials) {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  void Adopt(Socket& socket, const Hello& other);
  // Makes it the side that dials, and that host's.
  void Redial(int peer);
  void Send(Message message);
  void Reset();
  void NextRound() { ++self_.round; }
  void DropWaiting(uint64_t job);
  void SetWanted(bool is_wanted) { is_wanted_ = is_wanted; }
  void Tick(bool may_be_frozen = false);
  void Receive(Message message);

  int peer() const { return peer_; }
  Channel channel() const { return self_.channel; }
  bool up() const { return up_; }
  uint64_t incarnation() const { return other_.incarnation; }
  bool Precedes(const Hello& hello) const {
    return up_ && Age(other_) < Age(hello);
  }
  bool IsLaterAttempt(const Hello& hello) const {
    return up_ && other_.incarnation == hello.incarnation &&
           other_.attempt > hello.attempt;
  }
  bool Follows(const Hello& hello) const {
    return up_ && Age(other_) > Age(hello);
  }

 private:
  void Open(Socket& socket);
  void Close();
  static std::pair<uint64_t, int64_t> Age(const Hello& hello) {
    return {hello.incarnation, hello.round};
  }
  void GoUp(const Hello& other);
  void FailDial();

  Wire& wire_;
  Station& station_;
  Hello self_;
  int peer_;
  bool dials_;

  Socket* socket_ = nullptr;
  bool is_wanted_ = true;
  bool up_ = false;
  Hello other_;
  std::vector<Message> waiting_;
  absl::Time next_attempt_ = absl::InfinitePast();
  absl::Duration backoff_;
};

}  // namespace muster::sim
