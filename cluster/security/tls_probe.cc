#include "cluster/security/tls_probe.h"

#include <netdb.h>
#include <openssl/err.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cluster/host/socket_address.h"
#include "cluster/security/certificate.h"
#include "cluster/security/openssl.h"
#include "cluster/spec/stall_clock.h"

namespace muster::cluster {
namespace {

constexpr absl::Duration kProbeTimeout = absl::Seconds(1);
// The first byte of a TLS record: an alert, or a step of the handshake.
constexpr char kAlertRecord = 21;
constexpr char kHandshakeRecord = 22;

// What the other side made of a handshake.
struct Response {
  bool speaks_tls = false;
  std::string chain;  // Empty if it got no further.
};

bool AwaitSocket(int fd, int16_t event, absl::Time deadline) {
  pollfd watched = {.fd = fd, .events = event};
  const auto left = absl::ToInt64Milliseconds(deadline - MonotonicNow());
  return left > 0 && poll(&watched, 1, static_cast<int>(left)) == 1 &&
         (watched.revents & event) != 0;
}

std::string ChainOf(const SSL& session) {
  std::string pem;
  const STACK_OF(X509)* chain = SSL_get_peer_cert_chain(&session);
  for (int i = 0; i < sk_X509_num(chain); ++i) {
    pem += openssl::ToPem(*sk_X509_value(chain, i));
  }
  return pem;
}

// OpenSSL works on memory, since its own writes could raise SIGPIPE.
std::optional<Response> Handshake(int fd, absl::Time deadline) {
  constexpr unsigned char kHttp2[] = {2, 'h', '2'};
  const openssl::Owned<SSL_CTX> settings(SSL_CTX_new(TLS_client_method()));
  const openssl::Owned<SSL> session(SSL_new(settings.get()));
  if (session == nullptr) return std::nullopt;
  BIO* in = BIO_new(BIO_s_mem());
  BIO* out = BIO_new(BIO_s_mem());
  SSL_set_bio(session.get(), in, out);
  SSL_set_alpn_protos(session.get(), kHttp2, sizeof(kHttp2));

  std::optional<Response> response;
  for (;;) {
    const int result = SSL_connect(session.get());
    const std::string request = openssl::Drain(*out);
    send(fd, request.data(), request.size(), MSG_NOSIGNAL);
    if (SSL_get_error(session.get(), result) != SSL_ERROR_WANT_READ ||
        !AwaitSocket(fd, POLLIN, deadline)) {
      break;
    }
    std::array<char, 4096> bytes = {};
    const ssize_t size = recv(fd, bytes.data(), bytes.size(), 0);
    if (size <= 0) break;
    if (!response) {
      response = {bytes[0] == kAlertRecord || bytes[0] == kHandshakeRecord};
    }
    BIO_write(in, bytes.data(), static_cast<int>(size));
  }
  if (response) response->chain = ChainOf(*session);
  ERR_clear_error();
  return response;
}

std::optional<Response> Knock(const Address& address) {
  const SocketAddresses found =
      LookUpTcp({address.HostToLookUp(), address.port});
  const absl::Time deadline = MonotonicNow() + kProbeTimeout;
  for (const addrinfo* next = found.get(); next != nullptr;
       next = next->ai_next) {
    const int fd =
        socket(next->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0) continue;
    const absl::Cleanup hang_up = [fd] { close(fd); };
    if ((connect(fd, next->ai_addr, next->ai_addrlen) == 0 ||
         errno == EINPROGRESS) &&
        AwaitSocket(fd, POLLOUT, deadline)) {
      if (auto response = Handshake(fd, deadline)) return response;
    }
  }
  return std::nullopt;
}

}  // namespace

bool MayBeTlsFault(const absl::Status& error) {
  for (const char* phrase :
       {"Connection refused", "unreachable", "No route", "timed out"}) {
    if (absl::StrContains(error.message(), phrase)) return false;
  }
  return absl::StrContains(error.message(), "failed to connect");
}

absl::Status ProbeTls(const Address& address, const std::optional<Tls>& own) {
  const std::optional<Response> response = Knock(address);
  if (!response) return absl::OkStatus();
  if (response->speaks_tls && !own) {
    return absl::UnauthenticatedError(
        "The daemon requires mutual TLS, and the caller has no certificate. "
        "Set MUSTER_TLS_DIR or --tls-dir.");
  }
  if (!response->speaks_tls && own) {
    return absl::UnauthenticatedError(
        "The caller has a certificate, but the daemon does not speak TLS. Give "
        "both a TLS folder, or neither.");
  }
  if (response->chain.empty() || !own) return absl::OkStatus();
  const absl::Status verdict =
      VerifyCertificate(response->chain, own->authorities, TlsRole::kServer);
  if (verdict.ok()) return absl::OkStatus();
  return absl::UnauthenticatedError(
      absl::StrCat("The daemon's certificate ", verdict.message(), "."));
}

}  // namespace muster::cluster
