#include "cluster/security/openssl.h"

#include <openssl/err.h>
#include <openssl/pem.h>

namespace muster::cluster::openssl {
namespace {

Owned<BIO> ReaderOf(absl::string_view text) {
  return Owned<BIO>(BIO_new_mem_buf(text.empty() ? "" : text.data(),
                                    static_cast<int>(text.size())));
}

// By default OpenSSL would ask at the terminal.
int NoPassphrase(char* /*buffer*/, int /*size*/, int /*writing*/,
                 void* /*data*/) {
  return -1;
}

}  // namespace

std::vector<Owned<X509>> ParseCertificates(absl::string_view pem) {
  const Owned<BIO> reader = ReaderOf(pem);
  std::vector<Owned<X509>> certificates;
  while (X509* next =
             PEM_read_bio_X509(reader.get(), nullptr, NoPassphrase, nullptr)) {
    certificates.emplace_back(next);
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    certificates.clear();
  }
  // gRPC would take this thread's old errors for its own.
  ERR_clear_error();
  return certificates;
}

Owned<EVP_PKEY> ParseKey(absl::string_view pem) {
  Owned<EVP_PKEY> key(PEM_read_bio_PrivateKey(ReaderOf(pem).get(), nullptr,
                                              NoPassphrase, nullptr));
  ERR_clear_error();
  return key;
}

std::string ToPem(X509& certificate) {
  const Owned<BIO> text(BIO_new(BIO_s_mem()));
  PEM_write_bio_X509(text.get(), &certificate);
  return Drain(*text);
}

std::string ToPem(EVP_PKEY& key) {
  const Owned<BIO> text(BIO_new(BIO_s_mem()));
  PEM_write_bio_PrivateKey(text.get(), &key, nullptr, nullptr, 0, nullptr,
                           nullptr);
  return Drain(*text);
}

std::string Drain(BIO& memory) {
  std::string bytes(BIO_ctrl_pending(&memory), '\0');
  BIO_read(&memory, bytes.data(), static_cast<int>(bytes.size()));
  return bytes;
}

}  // namespace muster::cluster::openssl
