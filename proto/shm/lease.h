// The contract between a job's processes on one host and the daemon that they
// share.
//
// They work out the same abstract name. Whoever binds a SOCK_SEQPACKET socket
// to it first starts the daemon, and hands it that socket, so there is exactly
// one. A connection to it is a lease: the daemon runs for as long as there is
// any. Its holder never writes. It may shut down its side, and the daemon then
// closes the connection, at once if other leases remain, and otherwise as it
// exits.

#pragma once

#include <cstddef>

namespace muster::proto {

// The first byte of each of the daemon's packets. Text follows it.
enum class LeaseNews : char {
  kWaiting = 'W',  // For what.
  kReady = 'R',    // The name of its Unix socket.
  kFailed = 'F',   // Why.
};

inline constexpr size_t kMaxLeaseNewsBytes = 4096;

}  // namespace muster::proto
