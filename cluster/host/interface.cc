#include "cluster/host/interface.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "cluster/spec/address.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/status_macros.h"

namespace muster::cluster {
namespace {

struct InterfaceAddress {
  std::string name;
  std::string ip;  // Empty unless it can be dialled.
};

// A link-local address of IPv6 means nothing without the caller's interface.
std::string DiallableIp(const ifaddrs& entry) {
  if (entry.ifa_addr == nullptr || (entry.ifa_flags & IFF_UP) == 0) return "";
  std::array<char, INET6_ADDRSTRLEN> text = {};
  if (entry.ifa_addr->sa_family == AF_INET) {
    const auto* ipv4 = reinterpret_cast<const sockaddr_in*>(entry.ifa_addr);
    inet_ntop(AF_INET, &ipv4->sin_addr, text.data(), text.size());
  } else if (entry.ifa_addr->sa_family == AF_INET6) {
    const auto* ipv6 = reinterpret_cast<const sockaddr_in6*>(entry.ifa_addr);
    if (IN6_IS_ADDR_LINKLOCAL(&ipv6->sin6_addr)) return "";
    inet_ntop(AF_INET6, &ipv6->sin6_addr, text.data(), text.size());
  }
  return text.data();
}

// The system lists every address of IPv4 before those of IPv6.
absl::StatusOr<std::vector<InterfaceAddress>> ListInterfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) {
    return absl::ErrnoToStatus(errno, "cannot list the network interfaces");
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<InterfaceAddress> list;
  for (const ifaddrs* entry = first; entry != nullptr;
       entry = entry->ifa_next) {
    list.push_back({entry->ifa_name, DiallableIp(*entry)});
  }
  return list;
}

}  // namespace

absl::StatusOr<std::string> AddressOfInterface(absl::string_view names) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<InterfaceAddress> list,
                          ListInterfaces());
  std::set<std::string> usable;
  for (const auto& [name, ip] : list) {
    if (!ip.empty()) usable.insert(name);
  }
  const auto error = [&usable](absl::string_view problem) {
    return absl::InvalidArgumentError(
        absl::StrCat(problem, "; this host's interfaces with an address are: ",
                     usable.empty() ? "none" : absl::StrJoin(usable, ", ")));
  };

  std::string chosen;
  for (const absl::string_view wanted :
       absl::StrSplit(names, absl::ByAnyChar(", "), absl::SkipEmpty())) {
    bool known = false;
    for (const auto& [name, ip] : list) {
      if (name != wanted) continue;
      known = true;
      if (chosen.empty()) chosen = ip;
    }
    if (!known) {
      return error(
          absl::StrCat("there is no network interface ", Quoted(wanted)));
    }
  }
  if (!chosen.empty()) return chosen;
  return error(absl::StrCat("no network interface in ", Quoted(names),
                            " is up and has an address"));
}

std::vector<std::string> AddressesOfThisHost() {
  std::vector<std::string> ips;
  for (const auto& [name, ip] :
       ListInterfaces().value_or(std::vector<InterfaceAddress>())) {
    if (!ip.empty() && !Address{ip}.IsLoopback() &&
        std::count(ips.begin(), ips.end(), ip) == 0) {
      ips.push_back(ip);
    }
  }
  return ips;
}

}  // namespace muster::cluster
