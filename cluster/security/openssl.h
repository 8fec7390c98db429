// OpenSSL's objects as owned values, and their PEM text. For the few files that
// call OpenSSL; no header includes this one.

#pragma once

#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace muster::cluster::openssl {

struct Free {
  void operator()(BIO* object) const { BIO_free(object); }
  void operator()(BIGNUM* object) const { BN_free(object); }
  void operator()(EVP_PKEY* object) const { EVP_PKEY_free(object); }
  void operator()(SSL* object) const { SSL_free(object); }
  void operator()(SSL_CTX* object) const { SSL_CTX_free(object); }
  void operator()(X509* object) const { X509_free(object); }
  void operator()(X509_EXTENSION* object) const { X509_EXTENSION_free(object); }
  void operator()(X509_STORE* object) const { X509_STORE_free(object); }
  void operator()(X509_STORE_CTX* object) const { X509_STORE_CTX_free(object); }
  // The stack, and not what it holds.
  void operator()(STACK_OF(X509) * object) const { sk_X509_free(object); }
};

template <typename T>
using Owned = std::unique_ptr<T, Free>;

// Empty if there is none, or one is damaged.
std::vector<Owned<X509>> ParseCertificates(absl::string_view pem);
// Null if there is none, or it needs a passphrase.
Owned<EVP_PKEY> ParseKey(absl::string_view pem);

std::string ToPem(X509& certificate);
std::string ToPem(EVP_PKEY& key);
// Takes all that a memory BIO holds.
std::string Drain(BIO& memory);

}  // namespace muster::cluster::openssl
