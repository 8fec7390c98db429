// A stream to another daemon that begins with an exchange of Hellos and, on the
// side that dials, is made again whenever it closes.
//
// Only the event loop's thread may call it.

#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "cluster/security/credentials.h"
#include "cluster/spec/spec.h"
#include "server/codec/wire_message.h"
#include "server/loop/event_loop.h"
#include "server/transport/dialer.h"
#include "server/transport/stream.h"
#include "server/transport/tcp_activity.h"

namespace muster::server {

// What one end of a link says of itself.
struct Hello {
  int from = 0;
  int to = 0;
  uint64_t incarnation = 0;
  bool control = false;
  int64_t round = 0;    // How often it has closed both links of the pair.
  int64_t attempt = 0;  // How often it has opened this one.
};

class Link final : private Stream::Handler {
 public:
  struct Events {
    std::function<void()> up;
    // Returns false for a message that makes no sense, which closes the link.
    std::function<bool(const collectives::Bytes&)> message;
    // Of a link that was up, or that the other side refused for a reason.
    std::function<void(absl::string_view refusal)> down;
  };

  // `spec` must outlive it.
  Link(EventLoop& loop, const cluster::ClusterSpec& spec, Hello hello,
       Events events);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  // Makes this the side that dials, now and from then on. `credentials` must
  // outlive it. The target is named here. If it is called again, only the
  // candidates change.
  void Dial(Dialer::Target target, const cluster::Credentials& credentials);
  // As Reset and Dial, for another daemon than before.
  void Redial(Dialer::Target target, const cluster::Credentials& credentials);
  // Takes over a stream that the other side dialled. The link must be down.
  void Adopt(Stream stream, const Hello& other);

  // Holds the message until the link is up. `tag` is for DropWaiting.
  void Send(WireMessage message, uint64_t tag = 0);
  // Closes the link and drops what waits, with no event.
  void Reset();
  void NextRound() { ++hello_.round; }
  void DropWaiting(uint64_t tag);
  // While it is not, a link that is down is not dialled.
  void SetWanted(bool is_wanted) { is_wanted_ = is_wanted; }
  // While the other side `may_be_frozen`, a dial is not given up. On waking, it
  // would take that dial's end for this side's death.
  void Tick(bool may_be_frozen = false);
  // The other side can be reached again. A lost link is dialled now, as a dial
  // that began before then may wait for seconds to repeat a dropped packet.
  void Hurry();

  // How long ago bytes last arrived on this link, which is up, or longer.
  std::optional<absl::Duration> SilenceIn(const TcpActivity& activity) const;

  bool up() const { return up_; }
  // The other side's, as of when the link was last up.
  uint64_t incarnation() const { return other_.incarnation; }
  // Whether it is up, and was dialled before the link of that Hello, or after.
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
  void OnMessage(const collectives::Bytes& message) override;
  void OnClosed(const absl::Status& status) override;
  void Open(Stream stream);
  static std::pair<uint64_t, int64_t> Age(const Hello& hello) {
    return {hello.incarnation, hello.round};
  }
  void GoUp(const Hello& other);
  void FailDial(const absl::Status& status);

  EventLoop& loop_;
  const cluster::ClusterSpec& spec_;
  Hello hello_;
  const Events events_;

  Stream stream_;
  absl::Time opened_;
  bool is_wanted_ = true;
  bool up_ = false;
  Hello other_;
  std::vector<std::pair<uint64_t, WireMessage>> waiting_;

  std::optional<Dialer> dialer_;
};

// Holds the streams that other daemons dial until they have said Hello, and
// turns away those of another cluster.
class LinkAcceptor {
 public:
  // Takes the stream, or returns the reason for refusing it.
  using Admit = std::function<absl::Status(const Hello&, Stream&)>;

  // `spec` must outlive it.
  LinkAcceptor(const cluster::ClusterSpec& spec, int self, Admit admit);
  ~LinkAcceptor();

  void Add(Stream stream);

 private:
  class PendingHandshake;

  const cluster::ClusterSpec& spec_;
  const int self_;
  const Admit admit_;
  std::list<PendingHandshake> pending_;
  std::string last_complaint_;
};

// The error for a daemon that comes after a later one of the same task.
absl::Status RefuseOldIncarnation(const cluster::ClusterSpec& spec, int worker);

}  // namespace muster::server
