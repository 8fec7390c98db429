#include "cluster/host/address_search.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cluster/host/socket_address.h"
#include "cluster/spec/stall_clock.h"

namespace muster::cluster {
namespace {

// How long an address has to itself before the next is tried beside it.
constexpr absl::Duration kHeadStart = absl::Milliseconds(150);
// How long the last address has, which allows for one lost packet.
constexpr absl::Duration kLastChance = absl::Milliseconds(1500);

absl::Status AppendIps(const Address& address, std::vector<Address>& ips) {
  int error = 0;
  const SocketAddresses found = LookUpTcp(address, /*flags=*/0, &error);
  if (!found) {
    const bool unknown = error == EAI_NONAME || error == EAI_NODATA;
    return absl::Status(
        unknown ? absl::StatusCode::kNotFound : absl::StatusCode::kUnavailable,
        absl::StrCat(address.host, " does not resolve: ", gai_strerror(error)));
  }
  for (const addrinfo* next = found.get(); next != nullptr;
       next = next->ai_next) {
    std::array<char, NI_MAXHOST> text = {};
    getnameinfo(next->ai_addr, next->ai_addrlen, text.data(), text.size(),
                nullptr, 0, NI_NUMERICHOST);
    const Address ip = {text.data(), address.port};
    // An Address cannot name the interface that a link-local one needs.
    if (!absl::StrContains(ip.host, '%') &&
        std::count(ips.begin(), ips.end(), ip) == 0) {
      ips.push_back(ip);
    }
  }
  if (!ips.empty()) return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrCat(address.host, " resolves only to a link-local address"));
}

// Connections to one address after another, which overlap in time.
class ConnectionRace {
 public:
  explicit ConnectionRace(const std::vector<Address>& ips) : ips_(ips) {}
  ConnectionRace(const ConnectionRace&) = delete;
  ConnectionRace& operator=(const ConnectionRace&) = delete;
  ~ConnectionRace() {
    for (const pollfd& entrant : entrants_) {
      if (entrant.fd >= 0) close(entrant.fd);
    }
  }

  const Address& Run() {
    absl::Time due = absl::InfinitePast();
    while (!winner_) {
      const absl::Time now = MonotonicNow();
      if (running_ > 0 && now < due) {
        Watch(due - now);
      } else if (entrants_.size() < ips_.size()) {
        Start(ips_[entrants_.size()]);
        due = now + (entrants_.size() < ips_.size() ? kHeadStart : kLastChance);
      } else {
        break;
      }
    }
    return ips_[winner_.value_or(refused_.value_or(0))];
  }

 private:
  void Start(const Address& ip) {
    pollfd& entrant = entrants_.emplace_back(pollfd{-1, POLLOUT, 0});
    const SocketAddresses to = LookUpTcp(ip, AI_NUMERICHOST);
    if (!to) return;
    entrant.fd =
        socket(to->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (entrant.fd < 0) return;
    ++running_;
    if (connect(entrant.fd, to->ai_addr, to->ai_addrlen) != 0 &&
        errno != EINPROGRESS) {
      Finish(entrants_.size() - 1, errno);
    }
  }

  void Watch(absl::Duration wait) {
    const auto milliseconds = static_cast<int>(absl::ToInt64Milliseconds(wait));
    if (poll(entrants_.data(), entrants_.size(), milliseconds + 1) <= 0) return;
    for (size_t i = 0; i < entrants_.size() && !winner_; ++i) {
      if (entrants_[i].revents == 0) continue;
      int error = 0;
      socklen_t size = sizeof(error);
      getsockopt(entrants_[i].fd, SOL_SOCKET, SO_ERROR, &error, &size);
      Finish(i, error);
    }
  }

  void Finish(size_t index, int error) {
    close(std::exchange(entrants_[index].fd, -1));
    --running_;
    if (error == 0) winner_ = index;
    if (error == ECONNREFUSED && !refused_) refused_ = index;
  }

  const std::vector<Address>& ips_;
  std::vector<pollfd> entrants_;
  int running_ = 0;
  std::optional<size_t> winner_;
  // A host that refuses is at least reached.
  std::optional<size_t> refused_;
};

absl::StatusOr<Address> SearchNow(const std::vector<Address>& candidates,
                                  const std::vector<Address>& last_resorts) {
  std::vector<Address> ips;
  absl::Status why_none;
  for (const Address& candidate : candidates) {
    why_none.Update(AppendIps(candidate, ips));
  }
  if (ips.empty()) return why_none;
  for (const Address& last : last_resorts) {
    if (std::erase(ips, last) > 0) ips.push_back(last);
  }
  return ips.size() == 1 ? ips.front() : ConnectionRace(ips).Run();
}

}  // namespace

AddressSearch::AddressSearch(std::vector<Address> candidates,
                             std::vector<Address> last_resorts) {
  const auto promise =
      std::make_shared<std::promise<absl::StatusOr<Address>>>();
  result_ = promise->get_future();
  for (Address& candidate : candidates) {
    candidate.host = candidate.HostToLookUp();
  }
  if (candidates.size() == 1 && LookUpTcp(candidates.front(), AI_NUMERICHOST)) {
    promise->set_value(SearchNow(candidates, {}));
    return;
  }
  try {
    // Nothing can interrupt getaddrinfo, so nobody waits for the thread.
    std::thread([promise, candidates = std::move(candidates),
                 last_resorts = std::move(last_resorts)] {
      promise->set_value(SearchNow(candidates, last_resorts));
    }).detach();
  } catch (const std::system_error& error) {
    promise->set_value(absl::UnavailableError(absl::StrCat(
        "no thread can be started to find its address: ", error.what())));
  }
}

std::optional<absl::StatusOr<Address>> AddressSearch::Await(
    absl::Duration patience) const {
  if (patience != absl::InfiniteDuration() &&
      result_.wait_for(absl::ToChronoMicroseconds(patience)) !=
          std::future_status::ready) {
    return std::nullopt;
  }
  return result_.get();
}

}  // namespace muster::cluster
