#include "cluster/security/authority.h"

#include <openssl/ec.h>
#include <openssl/err.h>

#include <initializer_list>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "cluster/security/certificate.h"
#include "cluster/security/credentials.h"
#include "cluster/security/openssl.h"
#include "collectives/base/status_macros.h"

namespace muster::cluster {
namespace {

// A new certificate is valid already on a host whose clock is this far behind.
constexpr absl::Duration kClockSkew = absl::Hours(24);
constexpr int kSerialBits = 127;
constexpr size_t kMaxCommonName = 64;

// Each is in the syntax of OpenSSL's configuration files.
using Extensions = std::initializer_list<std::pair<int, std::string>>;

bool Describe(X509* certificate, const std::string& name, absl::Time expiry) {
  const openssl::Owned<BIGNUM> serial(BN_new());
  const std::string common_name = name.substr(0, kMaxCommonName);
  return X509_set_version(certificate, X509_VERSION_3) == 1 &&
         BN_rand(serial.get(), kSerialBits, BN_RAND_TOP_ONE,
                 BN_RAND_BOTTOM_ANY) == 1 &&
         BN_to_ASN1_INTEGER(serial.get(), X509_get_serialNumber(certificate)) !=
             nullptr &&
         ASN1_TIME_set(X509_getm_notBefore(certificate),
                       absl::ToTimeT(absl::Now() - kClockSkew)) != nullptr &&
         ASN1_TIME_set(X509_getm_notAfter(certificate),
                       absl::ToTimeT(expiry)) != nullptr &&
         X509_NAME_add_entry_by_NID(
             X509_get_subject_name(certificate), NID_commonName, MBSTRING_UTF8,
             reinterpret_cast<const unsigned char*>(common_name.c_str()), -1,
             -1, 0) == 1;
}

bool Extend(X509* certificate, X509* issuer, Extensions extensions) {
  X509V3_CTX context = {};
  X509V3_set_ctx(&context, issuer, certificate, nullptr, nullptr, 0);
  for (const auto& [id, value] : extensions) {
    const openssl::Owned<X509_EXTENSION> extension(
        X509V3_EXT_conf_nid(nullptr, &context, id, value.c_str()));
    if (extension == nullptr ||
        X509_add_ext(certificate, extension.get(), -1) != 1) {
      return false;
    }
  }
  return true;
}

// Without an issuer, the certificate signs itself.
absl::StatusOr<KeyPair> Certify(const std::string& name, absl::Time expiry,
                                Extensions extensions, X509* issuer,
                                EVP_PKEY* issuer_key) {
  const openssl::Owned<EVP_PKEY> key(EVP_EC_gen("P-256"));
  const openssl::Owned<X509> certificate(X509_new());
  if (issuer == nullptr) {
    issuer = certificate.get();
    issuer_key = key.get();
  }
  if (key != nullptr && Describe(certificate.get(), name, expiry) &&
      X509_set_pubkey(certificate.get(), key.get()) == 1 &&
      X509_set_issuer_name(certificate.get(), X509_get_subject_name(issuer)) ==
          1 &&
      Extend(certificate.get(), issuer, extensions) &&
      X509_sign(certificate.get(), issuer_key, EVP_sha256()) > 0) {
    return KeyPair{openssl::ToPem(*certificate), openssl::ToPem(*key)};
  }
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return absl::InternalError(
      absl::StrCat("OpenSSL cannot make a certificate for ", name, ": ",
                   reason != nullptr ? reason : "it gives no reason"));
}

}  // namespace

absl::StatusOr<KeyPair> CreateAuthority(absl::Time expiry) {
  // Errors name the authority, so two should be told apart.
  MUSTER_ASSIGN_OR_RETURN(const std::string random, MakeToken());
  return Certify(absl::StrCat("muster authority ", random.substr(0, 8)), expiry,
                 {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                  {NID_key_usage, "critical,keyCertSign"},
                  {NID_subject_key_identifier, "hash"}},
                 nullptr, nullptr);
}

absl::StatusOr<KeyPair> IssueCertificate(const KeyPair& authority,
                                         const std::string& host,
                                         absl::Time expiry) {
  const auto issuer = openssl::ParseCertificates(authority.certificate);
  const auto issuer_key = openssl::ParseKey(authority.key);
  if (issuer.empty() || issuer_key == nullptr) {
    return absl::InvalidArgumentError("The authority's files are damaged.");
  }
  const bool is_ip = absl::StrContains(host, ':') ||
                     host.find_first_not_of("0123456789.") == host.npos;
  return Certify(
      host, expiry,
      {{NID_basic_constraints, "critical,CA:FALSE"},
       {NID_key_usage, "critical,digitalSignature"},
       {NID_ext_key_usage, "serverAuth,clientAuth"},
       {NID_subject_key_identifier, "hash"},
       {NID_authority_key_identifier, "keyid"},
       {NID_subject_alt_name,
        absl::StrCat("DNS:", kCertifiedName, is_ip ? ",IP:" : ",DNS:", host,
                     ",DNS:localhost,IP:127.0.0.1,IP:::1")}},
      issuer[0].get(), issuer_key.get());
}

}  // namespace muster::cluster
