// What muster asks of a certificate. Thread-safe; all text is PEM.
//
// One belongs to the cluster if the cluster's authority signed it for the name
// "muster". Host names play no part: a scheduler chooses the hosts after the
// certificates were made, and members may all do the same things.

#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace muster::cluster {

inline constexpr char kCertifiedName[] = "muster";

enum class TlsRole : uint8_t { kClient, kServer };

// `chain` is a certificate, and then any that lead to one of `authorities`. The
// error is UNAUTHENTICATED, in words that complete "The certificate ...".
absl::Status VerifyCertificate(absl::string_view chain,
                               absl::string_view authorities, TlsRole role);

// The error's words complete "The key ...".
absl::Status VerifyKey(absl::string_view key, absl::string_view chain);

// When the first certificate runs out. An error if there is none, or one is
// damaged.
absl::StatusOr<absl::Time> ExpiryOf(absl::string_view chain);

}  // namespace muster::cluster
