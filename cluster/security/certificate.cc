#include "cluster/security/certificate.h"

#include <openssl/err.h>
#include <openssl/x509v3.h>

#include <ctime>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cluster/security/openssl.h"
#include "cluster/spec/diagnostic.h"

namespace muster::cluster {
namespace {

constexpr char kNoCertificate[] = "is damaged, or not in PEM format";

absl::Time ToTime(const ASN1_TIME* time) {
  std::tm parts = {};
  ASN1_TIME_to_tm(time, &parts);
  return absl::FromTM(parts, absl::UTCTimeZone());
}

std::string FormatUtc(const ASN1_TIME* time) {
  return absl::FormatTime("%F %T UTC", ToTime(time), absl::UTCTimeZone());
}

std::string IssuerOf(const X509* certificate) {
  const openssl::Owned<BIO> text(BIO_new(BIO_s_mem()));
  X509_NAME_print_ex(text.get(), X509_get_issuer_name(certificate), 0,
                     XN_FLAG_RFC2253);
  return Quoted(openssl::Drain(*text));
}

std::string DescribeFault(X509_STORE_CTX& check, TlsRole role) {
  const int error = X509_STORE_CTX_get_error(&check);
  const X509* leaf = X509_STORE_CTX_get0_cert(&check);
  const X509* culprit = X509_STORE_CTX_get_current_cert(&check);
  const char* whose = culprit == leaf ? "" : "has an authority that ";
  switch (error) {
    case X509_V_ERR_CERT_HAS_EXPIRED:
      return absl::StrCat(whose, "expired on ",
                          FormatUtc(X509_get0_notAfter(culprit)));
    case X509_V_ERR_CERT_NOT_YET_VALID:
      return absl::StrCat(whose, "is not valid before ",
                          FormatUtc(X509_get0_notBefore(culprit)),
                          "; check the clocks");
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY:
    case X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT:
    case X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN:
    case X509_V_ERR_CERT_SIGNATURE_FAILURE:
      return absl::StrCat("was signed by another authority, ", IssuerOf(leaf));
    case X509_V_ERR_HOSTNAME_MISMATCH:
      return absl::StrCat("lacks the DNS name \"", kCertifiedName, "\"");
    case X509_V_ERR_INVALID_PURPOSE:
      return absl::StrCat(
          "lacks the extended key usage ",
          role == TlsRole::kServer ? "serverAuth" : "clientAuth");
    default:
      return absl::StrCat("is not valid: ",
                          X509_verify_cert_error_string(error));
  }
}

}  // namespace

absl::Status VerifyCertificate(absl::string_view chain,
                               absl::string_view authorities, TlsRole role) {
  using openssl::Owned;
  const std::vector<Owned<X509>> presented = openssl::ParseCertificates(chain);
  if (presented.empty()) return absl::UnauthenticatedError(kNoCertificate);

  const Owned<X509_STORE> trusted(X509_STORE_new());
  for (const Owned<X509>& authority : openssl::ParseCertificates(authorities)) {
    X509_STORE_add_cert(trusted.get(), authority.get());
  }
  const Owned<STACK_OF(X509)> untrusted(sk_X509_new_null());
  for (const Owned<X509>& link : presented) {
    sk_X509_push(untrusted.get(), link.get());
  }
  const Owned<X509_STORE_CTX> check(X509_STORE_CTX_new());
  // The purpose brings the rules of a TLS handshake: usages and trust.
  bool valid =
      X509_STORE_CTX_init(check.get(), trusted.get(), presented[0].get(),
                          untrusted.get()) == 1 &&
      X509_STORE_CTX_set_default(check.get(), role == TlsRole::kServer
                                                  ? "ssl_server"
                                                  : "ssl_client") == 1 &&
      X509_VERIFY_PARAM_set1_host(X509_STORE_CTX_get0_param(check.get()),
                                  kCertifiedName, 0) == 1;
  if (valid) {
    // Or a certificate with no DNS name could pass by its common name.
    X509_VERIFY_PARAM_set_hostflags(X509_STORE_CTX_get0_param(check.get()),
                                    X509_CHECK_FLAG_NEVER_CHECK_SUBJECT);
    valid = X509_verify_cert(check.get()) == 1;
  }
  ERR_clear_error();
  if (valid) return absl::OkStatus();
  return absl::UnauthenticatedError(DescribeFault(*check, role));
}

absl::Status VerifyKey(absl::string_view key, absl::string_view chain) {
  const auto parsed = openssl::ParseKey(key);
  if (parsed == nullptr) {
    return absl::InvalidArgumentError(
        "is damaged, not in PEM format, or locked by a passphrase");
  }
  const auto certificates = openssl::ParseCertificates(chain);
  const bool matches =
      !certificates.empty() &&
      X509_check_private_key(certificates[0].get(), parsed.get()) == 1;
  ERR_clear_error();
  if (matches) return absl::OkStatus();
  return absl::InvalidArgumentError("belongs to another certificate");
}

absl::StatusOr<absl::Time> ExpiryOf(absl::string_view chain) {
  const auto certificates = openssl::ParseCertificates(chain);
  if (certificates.empty()) return absl::InvalidArgumentError(kNoCertificate);
  return ToTime(X509_get0_notAfter(certificates[0].get()));
}

}  // namespace muster::cluster
