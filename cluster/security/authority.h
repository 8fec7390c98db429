// Makes a certificate authority, and certificates that it signs: P-256 keys,
// and all text PEM. Thread-safe.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace muster::cluster {

struct KeyPair {
  std::string certificate;
  std::string key;
};

absl::StatusOr<KeyPair> CreateAuthority(absl::Time expiry);

// For a daemon or a client. It names `host`, a host name or an IP address, and
// loopback too, for the sake of tools that check host names.
absl::StatusOr<KeyPair> IssueCertificate(const KeyPair& authority,
                                         const std::string& host,
                                         absl::Time expiry);

}  // namespace muster::cluster
