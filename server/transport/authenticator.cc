#include "server/transport/authenticator.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_context.h>

#include <optional>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cluster/security/certificate.h"
#include "cluster/spec/stall_clock.h"
#include "server/loop/log.h"
#include "server/transport/stream.h"

namespace muster::server {
namespace {

absl::Status CheckCertificate(const grpc::ServerContextBase& call,
                              const cluster::Tls& tls) {
  const auto property = [context = call.auth_context()](const char* name) {
    if (context == nullptr) return std::string();
    const std::vector<grpc::string_ref> values =
        context->FindPropertyValues(name);
    return values.empty() ? std::string()
                          : std::string(values[0].data(), values[0].size());
  };
  const std::string certificate = property(GRPC_X509_PEM_CERT_PROPERTY_NAME);
  if (certificate.empty()) {
    return absl::UnauthenticatedError(
        "The daemon requires mutual TLS, and the caller has no certificate.");
  }
  const absl::Status verdict = cluster::VerifyCertificate(
      certificate + property(GRPC_X509_PEM_CERT_CHAIN_PROPERTY_NAME),
      tls.authorities, cluster::TlsRole::kClient);
  if (verdict.ok()) return absl::OkStatus();
  return absl::UnauthenticatedError(
      absl::StrCat("The caller's certificate ", verdict.message(), "."));
}

absl::Status CheckBearer(const grpc::ServerContextBase& call,
                         const std::string& token) {
  const auto header = call.client_metadata().find(cluster::kTokenHeader);
  if (header == call.client_metadata().end()) {
    return absl::UnauthenticatedError(
        "The daemon requires a token, and the caller has none. Set "
        "MUSTER_TOKEN or MUSTER_TOKEN_FILE.");
  }
  const absl::string_view value(header->second.data(), header->second.size());
  if (absl::StartsWithIgnoreCase(value, cluster::kTokenPrefix) &&
      cluster::IsSameToken(value.substr(cluster::kTokenPrefix.size()), token)) {
    return absl::OkStatus();
  }
  return absl::UnauthenticatedError(
      "The caller's token is wrong: it differs from the daemon's.");
}

}  // namespace

std::shared_ptr<grpc::ServerCredentials> Authenticator::PortCredentials()
    const {
  const std::optional<cluster::Tls>& tls = credentials_.tls;
  if (!tls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_BUT_DONT_VERIFY);
  options.pem_root_certs = tls->authorities;
  options.pem_key_cert_pairs = {{tls->key, tls->certificate}};
  return grpc::SslServerCredentials(options);
}

bool Authenticator::OnConnection(int socket) {
  if (!ChecksUsers()) return connections_.Add(socket, absl::OkStatus());
  const absl::StatusOr<uid_t> owner = owners_.OfCaller(socket);
  return !absl::IsCancelled(owner.status()) &&
         connections_.Add(socket, credentials_.local_users->AdmitOwner(owner));
}

absl::Status Authenticator::Check(const grpc::ServerContextBase& call) {
  if (credentials_.empty() && !ChecksUsers()) return absl::OkStatus();
  // These came through the Unix socket, which has checked their user.
  const std::string peer = call.peer();
  if (absl::StartsWith(peer, "fd:") || absl::StartsWith(peer, "unix")) {
    return absl::OkStatus();
  }
  // gRPC forgets the peer of a call that has been cancelled.
  absl::Status gone = absl::UnauthenticatedError("The caller has gone.");
  if (HostOfPeer(peer).empty()) return gone;
  absl::Status status;
  if (ChecksUsers()) {
    const std::optional<TcpConnection> connection = connections_.Find(peer);
    if (!connection) return gone;
    status = connection->verdict;
  }
  if (credentials_.tls) status = CheckCertificate(call, *credentials_.tls);
  if (status.ok() && !credentials_.token.empty()) {
    status = CheckBearer(call, credentials_.token);
  }
  if (!status.ok()) LogRefusal(peer, status);
  return status;
}

// Callers try again and again, and strangers must not fill the disk.
void Authenticator::LogRefusal(const std::string& peer,
                               const absl::Status& refusal) {
  constexpr size_t kMostLinesAMinute = 16;
  const std::string line = absl::StrCat(
      "Refused a call from ", HostOfPeer(peer), ": ", refusal.message());
  const absl::Time now = cluster::MonotonicNow();
  const MutexLock lock(mutex_);
  if (now - logged_since_ > absl::Minutes(1)) {
    logged_since_ = now;
    logged_.clear();
  }
  if (logged_.size() < kMostLinesAMinute && logged_.insert(line).second) {
    LogError(line);
  }
}

}  // namespace muster::server
