// `muster certs`: makes an authority once, and TLS folders that it signs.

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/console.h"
#include "cluster/host/small_file.h"
#include "cluster/security/authority.h"
#include "cluster/security/certificate.h"
#include "cluster/security/credentials.h"
#include "cluster/spec/address.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"
#include "proto/shm/unique_fd.h"

namespace muster::cli {
namespace {

using Path = std::filesystem::path;

constexpr char kAuthorityFolder[] = "ca";
constexpr char kAuthorityKeyFile[] = "ca.key";
constexpr absl::Duration kDay = absl::Hours(24);
constexpr mode_t kPublic = 0644;
constexpr mode_t kSecret = 0600;

std::string Shown(const Path& path) {
  return collectives::Printable(path.string(), std::string::npos);
}

absl::Status MakeFolder(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (!error) return absl::OkStatus();
  return absl::ErrnoToStatus(error.value(), "Cannot create " + path.string());
}

struct PemFile {
  Path path;
  absl::string_view text;
  mode_t mode = kPublic;
  // Where it is written first.
  std::string draft;
};

// Returns an errno, or 0.
int WriteDraft(PemFile& file) {
  std::string draft = file.path.string() + ".XXXXXX";
  const proto::UniqueFd fd(mkostemp(draft.data(), O_CLOEXEC));
  if (!fd.valid()) return errno;
  file.draft = draft;
  if (const int error = WriteAll(fd.get(), file.text); error != 0) return error;
  return fchmod(fd.get(), file.mode) == 0 && fsync(fd.get()) == 0 ? 0 : errno;
}

// No reader finds half of a file, or a key that is open to others. All are
// written before any is replaced, so that a full disk cannot leave a new key
// beside an old certificate.
absl::Status Replace(std::vector<PemFile> files) {
  absl::Status status;
  const auto note = [&status](int error, const PemFile& file) {
    if (error == 0) return;
    status = absl::ErrnoToStatus(error, "Cannot write " + file.path.string());
  };
  for (PemFile& file : files) {
    if (status.ok()) note(WriteDraft(file), file);
  }
  for (const PemFile& file : files) {
    if (status.ok() &&
        std::rename(file.draft.c_str(), file.path.c_str()) != 0) {
      note(errno, file);
    }
    if (!status.ok() && !file.draft.empty()) unlink(file.draft.c_str());
  }
  return status;
}

absl::StatusOr<cluster::KeyPair> MakeAuthority(const Path& folder) {
  MUSTER_ASSIGN_OR_RETURN(
      cluster::KeyPair authority,
      cluster::CreateAuthority(absl::Now() + kAuthorityDays * kDay));
  MUSTER_RETURN_IF_ERROR(MakeFolder(folder));
  MUSTER_RETURN_IF_ERROR(
      Replace({{folder / kAuthorityKeyFile, authority.key, kSecret},
               {folder / cluster::kAuthorityFile, authority.certificate}}));
  MUSTER_RETURN_IF_ERROR(Print(absl::StrCat(
      Shown(folder), ": a new authority. Keep it here; no host needs it.\n")));
  return authority;
}

// Half an authority is an error: a new one would disown what the old one
// signed.
absl::StatusOr<cluster::KeyPair> OpenAuthority(const Path& folder) {
  const std::string key_path = folder / kAuthorityKeyFile;
  const absl::StatusOr<std::string> certificate = cluster::ReadSmallFile(
      folder / cluster::kAuthorityFile, "authority's certificate");
  const absl::StatusOr<std::string> key =
      cluster::ReadSmallFile(key_path, "authority's key");
  if (absl::IsNotFound(certificate.status()) &&
      absl::IsNotFound(key.status())) {
    return MakeAuthority(folder);
  }
  if (!certificate.ok()) return certificate.status();
  if (!key.ok()) return key.status();
  if (const absl::Status status = cluster::VerifyKey(*key, *certificate);
      !status.ok()) {
    return cluster::Location{key_path}.Prefix(status);
  }
  return cluster::KeyPair{*certificate, *key};
}

absl::Status Issue(const cluster::KeyPair& authority, const Path& folder,
                   int days) {
  MUSTER_ASSIGN_OR_RETURN(const absl::Time limit,
                          cluster::ExpiryOf(authority.certificate));
  const absl::Time expiry = std::min(absl::Now() + days * kDay, limit);
  MUSTER_ASSIGN_OR_RETURN(
      const cluster::KeyPair issued,
      cluster::IssueCertificate(authority, folder.filename(), expiry));
  const absl::Status status = cluster::VerifyCertificate(
      issued.certificate, authority.certificate, cluster::TlsRole::kServer);
  if (!status.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat("The new certificate would be refused, since it ",
                     status.message(), ". Start again in an empty folder."));
  }
  MUSTER_RETURN_IF_ERROR(MakeFolder(folder));
  MUSTER_RETURN_IF_ERROR(
      Replace({{folder / cluster::kAuthorityFile, authority.certificate},
               {folder / cluster::kKeyFile, issued.key, kSecret},
               {folder / cluster::kCertificateFile, issued.certificate}}));
  return Print(absl::StrCat(
      Shown(folder), ": valid until ",
      absl::FormatTime("%F", expiry, absl::UTCTimeZone()),
      ". Give it to daemons and clients as --tls-dir or MUSTER_TLS_DIR.\n"));
}

// It becomes both a folder's name and a certificate's.
absl::StatusOr<std::string> ParseName(const std::string& name) {
  const absl::StatusOr<cluster::Address> address = cluster::Address::Parse(
      absl::StrContains(name, ':') ? absl::StrCat("[", name, "]:1")
                                   : absl::StrCat(name, ":1"));
  if (address.ok() && address->host != kAuthorityFolder) return address->host;
  return absl::InvalidArgumentError(absl::StrCat(
      cluster::Quoted(name), " cannot name a certificate. Give a host name or ",
      "an IP address, without a port, and other than \"ca\"."));
}

}  // namespace

int MakeCertificates(const CertsFlags& flags) {
  std::vector<std::string> names;
  for (const std::string& given : flags.names) {
    const absl::StatusOr<std::string> name = ParseName(given);
    if (!name.ok()) return Fail(name.status(), kBadUsage);
    names.push_back(*name);
  }
  if (names.empty()) names = {"cluster"};

  const Path root = flags.dir;
  if (const absl::Status made = MakeFolder(root); !made.ok()) return Fail(made);
  // Two runs at once must not each make an authority.
  const proto::UniqueFd lock(open(root.c_str(), O_RDONLY | O_CLOEXEC));
  flock(lock.get(), LOCK_EX);
  const absl::StatusOr<cluster::KeyPair> authority =
      OpenAuthority(root / kAuthorityFolder);
  if (!authority.ok()) return Fail(authority.status());
  for (const std::string& name : names) {
    const absl::Status status = Issue(*authority, root / name, flags.days);
    if (!status.ok()) return Fail(status);
  }
  return 0;
}

}  // namespace muster::cli
