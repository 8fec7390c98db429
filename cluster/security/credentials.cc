#include "cluster/security/credentials.h"

#include <openssl/crypto.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "cluster/file/text_encoding.h"
#include "cluster/host/small_file.h"
#include "cluster/security/certificate.h"
#include "cluster/security/tcp_owners.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/status_macros.h"

namespace muster::cluster {
namespace {

constexpr size_t kMinTokenBytes = 8;
constexpr size_t kMaxTokenBytes = 1024;

// As some editor or shell saved it.
absl::StatusOr<std::string> ReadText(const std::string& path,
                                     absl::string_view noun) {
  MUSTER_ASSIGN_OR_RETURN(const std::string bytes, ReadSmallFile(path, noun));
  absl::StatusOr<std::string> text = DecodeText(bytes, path);
  if (text.ok()) return text;
  // Its own error would quote some of the secret.
  return Location{path}.Error("is not text, as a ", noun, " must be");
}

absl::StatusOr<std::string> CheckToken(absl::string_view text,
                                       absl::string_view origin) {
  const absl::string_view token = absl::StripAsciiWhitespace(text);
  if (token.size() >= kMinTokenBytes && token.size() <= kMaxTokenBytes &&
      std::all_of(token.begin(), token.end(), absl::ascii_isgraph)) {
    return std::string(token);
  }
  return Location{origin}.Error(
      "a token is one word of ", kMinTokenBytes, " to ", kMaxTokenBytes,
      " ASCII characters; `openssl rand -hex 32` makes a good one");
}

absl::StatusOr<std::string> ReadToken(const Environment& environment,
                                      const std::string& path) {
  if (environment.Has("MUSTER_TOKEN")) {
    return CheckToken(environment.Get("MUSTER_TOKEN"), "MUSTER_TOKEN");
  }
  if (path.empty()) return "";
  const absl::StatusOr<std::string> text = ReadText(path, "token file");
  return text.ok() ? CheckToken(*text, path) : text;
}

absl::StatusOr<Tls> ReadTls(const std::string& dir) {
  const auto path = [&dir](const char* file) {
    return (std::filesystem::path(dir) / file).string();
  };
  const auto blame = [&path](const char* file, const absl::Status& error) {
    return Location{path(file)}.Prefix(error);
  };
  std::error_code ignored;
  Tls tls{.dir = std::filesystem::absolute(dir, ignored)};
  for (const auto& [file, noun, text] :
       {std::tuple(kAuthorityFile, "authority's certificate", &tls.authorities),
        std::tuple(kCertificateFile, "certificate", &tls.certificate),
        std::tuple(kKeyFile, "key", &tls.key)}) {
    absl::StatusOr<std::string> read = ReadText(path(file), noun);
    if (absl::IsNotFound(read.status())) {
      return absl::NotFoundError(absl::StrCat(
          read.status().message(),
          "; a TLS folder holds ca.crt, tls.crt and tls.key, as the "
          "DIR/cluster of `muster certs DIR` does"));
    }
    if (!read.ok()) return read.status();
    *text = *std::move(read);
  }
  if (const auto expiry = ExpiryOf(tls.authorities); !expiry.ok()) {
    return blame(kAuthorityFile, expiry.status());
  }
  if (const absl::Status status =
          VerifyCertificate(tls.certificate, tls.authorities, TlsRole::kClient);
      !status.ok()) {
    return blame(kCertificateFile, status);
  }
  if (const absl::Status status = VerifyKey(tls.key, tls.certificate);
      !status.ok()) {
    return blame(kKeyFile, status);
  }
  return tls;
}

}  // namespace

Environment::Variables Credentials::ToVariables() const {
  Environment::Variables variables;
  if (tls) variables["MUSTER_TLS_DIR"] = tls->dir;
  if (!token.empty()) variables["MUSTER_TOKEN"] = token;
  return variables;
}

absl::Status Credentials::CheckListener(const Address& address) const {
  if (!local_users || tls || !address.IsLoopback()) return absl::OkStatus();
  const absl::StatusOr<std::vector<uid_t>> owners =
      TcpOwners().OfListeners(address);
  if (absl::IsResourceExhausted(owners.status())) {
    return absl::UnavailableError(owners.status().message());
  }
  // On a kernel that cannot tell, the token is all that there is.
  if (!owners.ok() && !token.empty()) return absl::OkStatus();
  if (!owners.ok()) {
    return absl::UnauthenticatedError(absl::StrCat(
        "There is no telling which user listens at ", address.ToString(), ": ",
        owners.status().message(),
        ". Give both sides a token (MUSTER_TOKEN), or MUSTER_INSECURE=1."));
  }
  if (owners->empty()) return absl::UnavailableError("Connection refused");
  for (const uid_t owner : *owners) {
    if (local_users->HasUserOrTheirGroup(owner)) continue;
    return absl::UnauthenticatedError(absl::StrCat(
        "The port ", address.ToString(), " is held by user ", owner,
        ", whom this process, of user ", geteuid(),
        ", does not trust. Choose another port, or list that user in "
        "MUSTER_SOCKET_USERS or socket_users."));
  }
  return absl::OkStatus();
}

absl::StatusOr<Security> ChooseSecurity(const Environment& environment,
                                        Security file) {
  if (environment.Has("MUSTER_TLS_DIR")) {
    file.tls_dir = environment.Get("MUSTER_TLS_DIR");
  }
  if (environment.Has("MUSTER_TOKEN_FILE")) {
    file.token_file = environment.Get("MUSTER_TOKEN_FILE");
  }
  if (environment.Has("MUSTER_ETCD_TLS_DIR")) {
    file.etcd_tls_dir = environment.Get("MUSTER_ETCD_TLS_DIR");
  }
  if (environment.Has("MUSTER_SOCKET_USERS")) {
    file.socket_users =
        absl::StrSplit(environment.Get("MUSTER_SOCKET_USERS"),
                       absl::ByAnyChar(", "), absl::SkipEmpty());
  }
  if (environment.Has("MUSTER_INSECURE")) {
    MUSTER_ASSIGN_OR_RETURN(file.insecure,
                            environment.GetSwitch("MUSTER_INSECURE"));
  }
  return file;
}

absl::StatusOr<Credentials> ReadCredentials(const Environment& environment,
                                            const Security& file) {
  MUSTER_ASSIGN_OR_RETURN(const Security security,
                          ChooseSecurity(environment, file));
  MUSTER_ASSIGN_OR_RETURN(std::string token,
                          ReadToken(environment, security.token_file));
  Credentials credentials{.token = std::move(token)};
  if (security.tls_dir.empty()) return credentials;
  MUSTER_ASSIGN_OR_RETURN(credentials.tls, ReadTls(security.tls_dir));
  return credentials;
}

absl::StatusOr<Tls> ReadEtcdTls(const std::string& dir) {
  const auto path = [&dir](const char* file) {
    return (std::filesystem::path(dir) / file).string();
  };
  Tls tls{.dir = dir};
  MUSTER_ASSIGN_OR_RETURN(tls.authorities, ReadText(path(kAuthorityFile),
                                                    "authority's certificate"));
  if (const auto expiry = ExpiryOf(tls.authorities); !expiry.ok())
    return Location{path(kAuthorityFile)}.Prefix(expiry.status());
  const auto certificate = ReadText(path(kCertificateFile), "certificate");
  const auto key = ReadText(path(kKeyFile), "key");
  if (absl::IsNotFound(certificate.status()) && absl::IsNotFound(key.status()))
    return tls;
  MUSTER_ASSIGN_OR_RETURN(tls.certificate, certificate);
  MUSTER_ASSIGN_OR_RETURN(tls.key, key);
  const absl::Status fits = VerifyKey(tls.key, tls.certificate);
  if (!fits.ok()) return Location{path(kKeyFile)}.Prefix(fits);
  return tls;
}

absl::StatusOr<Credentials> ReadOrMakeCredentials(
    const Environment& environment, const Security& file) {
  absl::StatusOr<Credentials> credentials = ReadCredentials(environment, file);
  if (!credentials.ok() || !credentials->token.empty()) return credentials;
  MUSTER_ASSIGN_OR_RETURN(credentials->token, MakeToken());
  return credentials;
}

absl::Status CheckProtection(const Address& address,
                             const Credentials& credentials,
                             const Security& security) {
  if (address.IsLoopback() || !credentials.empty() || security.insecure) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "For ", address.ToString(),
      ", musterd must listen beyond loopback, where anyone who reaches the "
      "port could join the group and read its tensors. Give every host "
      "certificates (`muster certs`, MUSTER_TLS_DIR) or one token "
      "(MUSTER_TOKEN, MUSTER_TOKEN_FILE). On a network that you trust, "
      "--insecure or MUSTER_INSECURE=1 does without."));
}

absl::StatusOr<std::string> MakeToken() {
  std::array<char, 32> bytes = {};
  if (getentropy(bytes.data(), bytes.size()) != 0) {
    return absl::ErrnoToStatus(errno, "Cannot get random bytes for a token");
  }
  return absl::BytesToHexString({bytes.data(), bytes.size()});
}

bool IsSameToken(absl::string_view one, absl::string_view other) {
  return one.size() == other.size() &&
         CRYPTO_memcmp(one.data(), other.data(), one.size()) == 0;
}

}  // namespace muster::cluster
