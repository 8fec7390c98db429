// Finds the IP address at which to call a daemon, without blocking its caller.
//
// Names are resolved by the system, and never by gRPC, whose own resolver knows
// only DNS and the hosts file and waits for a dead name server even then. Of
// several IP addresses, the first to accept a connection is chosen, so one that
// leads nowhere costs a fraction of a second. Thread-safe.

#pragma once

#include <future>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cluster/spec/address.h"

namespace muster::cluster {

class AddressSearch {
 public:
  // `candidates` are not empty, and come best first. The IP addresses in
  // `last_resorts` are tried after all others, in that order. A search that is
  // dropped ends by itself.
  explicit AddressSearch(std::vector<Address> candidates,
                         std::vector<Address> last_resorts = {});

  // Nothing if the search takes longer than `patience`. If no address accepts,
  // the likeliest is returned, so that a call to it says why. The error is
  // NOT_FOUND if the name is unknown, and otherwise UNAVAILABLE.
  std::optional<absl::StatusOr<Address>> Await(absl::Duration patience) const;

 private:
  std::shared_future<absl::StatusOr<Address>> result_;
};

}  // namespace muster::cluster
