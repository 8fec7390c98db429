#include "cluster/spec/address.h"

#include <arpa/inet.h>
#include <netinet/in.h>

#include <algorithm>
#include <cstddef>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cluster/spec/diagnostic.h"

namespace muster::cluster {
namespace {

constexpr size_t kMaxHostLength = 253;

bool IsIpv4(const std::string& host) {
  in_addr parsed;
  return inet_pton(AF_INET, host.c_str(), &parsed) == 1;
}

// One spelling for each address, so that equal addresses compare equal.
std::optional<std::string> CanonicalIpv6(const std::string& host) {
  in6_addr parsed;
  char text[INET6_ADDRSTRLEN];
  if (inet_pton(AF_INET6, host.c_str(), &parsed) != 1) return std::nullopt;
  return inet_ntop(AF_INET6, &parsed, text, sizeof(text));
}

bool IsHostName(absl::string_view host) {
  if (host.size() > kMaxHostLength) return false;
  absl::ConsumeSuffix(&host, ".");
  for (const absl::string_view label : absl::StrSplit(host, '.')) {
    if (label.empty() || label.front() == '-' ||
        label.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_") !=
            label.npos) {
      return false;
    }
  }
  return true;
}

}  // namespace

absl::StatusOr<Address> Address::Parse(absl::string_view text) {
  const auto error = [text](absl::string_view problem) {
    return absl::InvalidArgumentError(
        absl::StrCat("address ", Quoted(text), " ", problem));
  };
  const std::string lower =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  absl::string_view rest = lower;
  if (absl::ConsumePrefix(&rest, "grpc://")) absl::ConsumeSuffix(&rest, "/");
  if (rest.empty()) return error("is empty; write host:port");
  if (absl::StrContains(rest, "://")) {
    return error("has a scheme other than grpc://; write host:port");
  }
  if (rest.find_first_of(",;") != rest.npos) {
    return error("holds a separator; give each address as an item of a list");
  }
  if (!std::all_of(rest.begin(), rest.end(), absl::ascii_isgraph)) {
    return error("holds a space or a character outside ASCII; write host:port");
  }

  const size_t colon = rest.rfind(':');
  if (colon == rest.npos || rest.back() == ':' || rest.back() == ']') {
    return error("has no port; write host:port, as in node-a:7070");
  }
  const absl::string_view host = rest.substr(0, colon);
  const absl::string_view port = rest.substr(colon + 1);

  Address address{.host = std::string(host)};
  if (host.empty()) return error("has no host; write host:port");
  if (host.front() == '[' && host.back() == ']') {
    const auto ip = CanonicalIpv6(address.host.substr(1, host.size() - 2));
    if (!ip) return error("has no valid IPv6 address between its brackets");
    address.host = *ip;
  } else if (absl::StrContains(host, ":")) {
    return error(
        "has several colons; put an IPv6 address in brackets, as in "
        "[::1]:2222");
  } else if (host.find_first_not_of("0123456789.") == host.npos) {
    if (!IsIpv4(address.host)) return error("is not a valid IPv4 address");
  } else if (!IsHostName(host)) {
    return error(
        "has an invalid host name; use up to 253 letters, digits, dots and "
        "hyphens");
  }
  if (!absl::ascii_isdigit(port.front()) ||
      !absl::SimpleAtoi(port, &address.port) || address.port < 1 ||
      address.port > kMaxPort) {
    return error("needs a port from 1 to 65535");
  }
  return address;
}

std::string Address::ToString() const {
  return absl::StrContains(host, ":") ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

std::string Address::ToGrpcTarget() const {
  in_addr ipv4 = {};
  if (host == "localhost") return absl::StrCat("ipv4:127.0.0.1:", port);
  if (inet_pton(AF_INET, host.c_str(), &ipv4) == 1) return "ipv4:" + ToString();
  return (absl::StrContains(host, ':') ? "ipv6:" : "dns:///") + ToString();
}

std::string Address::HostToLookUp() const {
  return host == "localhost" ? "127.0.0.1" : host;
}

bool Address::IsLoopback() const {
  if (host == "localhost" || host == "localhost." || host == "::1") return true;
  const std::string ipv4(absl::StripPrefix(host, "::ffff:"));
  return absl::StartsWith(ipv4, "127.") && IsIpv4(ipv4);
}

}  // namespace muster::cluster
