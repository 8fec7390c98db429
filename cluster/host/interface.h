// The addresses of this host's network interfaces. Thread-safe.

#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace muster::cluster {

// The IP address of the first interface in `names`, a comma-separated list,
// that is up and has one. IPv4 comes before IPv6. INVALID_ARGUMENT if any name
// is not an interface of this host, or if none of them has an address.
absl::StatusOr<std::string> AddressOfInterface(absl::string_view names);

// The IP addresses at which other hosts might reach this one, IPv4 first.
std::vector<std::string> AddressesOfThisHost();

}  // namespace muster::cluster
