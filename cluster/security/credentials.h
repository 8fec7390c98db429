// The secrets with which a process proves that it belongs to a cluster.
// docs/security.md describes them. Plain values; no message shows one.

#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cluster/security/socket_acl.h"
#include "cluster/spec/environment.h"
#include "cluster/spec/spec.h"

namespace muster::cluster {

// The files of a TLS folder, named as in a Kubernetes secret.
inline constexpr char kAuthorityFile[] = "ca.crt";
inline constexpr char kCertificateFile[] = "tls.crt";
inline constexpr char kKeyFile[] = "tls.key";

// A call carries the token in this header, after the prefix.
inline constexpr char kTokenHeader[] = "authorization";
inline constexpr absl::string_view kTokenPrefix = "Bearer ";

struct Tls {
  // The absolute path of the folder, and the text of its files.
  std::string dir;
  std::string authorities;
  std::string certificate;
  std::string key;
};

struct Credentials {
  // Whether there is no secret.
  bool empty() const { return !tls && token.empty(); }
  // The variables that give these to another process.
  Environment::Variables ToVariables() const;
  // Whether to send the token or any tensor to whoever listens at `address`.
  // UNAUTHENTICATED for a stranger, and UNAVAILABLE while nobody listens, since
  // a stranger could start to.
  absl::Status CheckListener(const Address& address) const;

  std::optional<Tls> tls;
  std::string token;
  // If it is set, only these users may listen at a loopback port that this
  // process calls without TLS, or call one that it serves without any secret.
  std::optional<SocketAcl> local_users;
};

// `file`, with the settings that the environment has in place of its own.
absl::StatusOr<Security> ChooseSecurity(const Environment& environment,
                                        Security file = {});

// Reads what the environment or else `file` names, and checks that it would be
// accepted.
absl::StatusOr<Credentials> ReadCredentials(const Environment& environment,
                                            const Security& file = {});

// Of Security::etcd_tls_dir. The certificate and the key may both be missing.
absl::StatusOr<Tls> ReadEtcdTls(const std::string& dir);

// For a cluster that starts in one place: the same, with a new token if there
// is none.
absl::StatusOr<Credentials> ReadOrMakeCredentials(
    const Environment& environment, const Security& file = {});

// An error, which says what to do, unless a daemon may be reached at `address`
// with this protection.
absl::Status CheckProtection(const Address& address,
                             const Credentials& credentials,
                             const Security& security);

// 256 random bits, in hexadecimal.
absl::StatusOr<std::string> MakeToken();

// Takes no longer for a guess that is closer.
bool IsSameToken(absl::string_view one, absl::string_view other);

}  // namespace muster::cluster
