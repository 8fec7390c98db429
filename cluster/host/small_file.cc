#include "cluster/host/small_file.h"

#include <cerrno>
#include <cstdio>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "cluster/spec/diagnostic.h"

namespace muster::cluster {
namespace {

absl::Status CannotRead(const std::string& path, absl::string_view noun,
                        int error) {
  absl::StatusCode code = absl::StatusCode::kInvalidArgument;
  if (error == ENOENT) code = absl::StatusCode::kNotFound;
  if (error == EACCES) code = absl::StatusCode::kPermissionDenied;
  return Location{path}.Prefix(
      {code, error == EISDIR
                 ? absl::StrCat("is a directory; name the ", noun, " inside it")
                 : absl::StrCat("cannot read the ", noun, ": ",
                                std::generic_category().message(error))});
}

}  // namespace

absl::StatusOr<std::string> ReadSmallFile(const std::string& path,
                                          absl::string_view noun) {
  // One byte past the limit tells a file that is too large, or endless.
  std::string bytes(kMaxFileBytes + 1, '\0');
  std::FILE* file = std::fopen(path.c_str(), "rbe");
  if (file == nullptr) return CannotRead(path, noun, errno);
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file));
  const int error = std::ferror(file) != 0 ? errno : 0;
  std::fclose(file);
  if (error != 0) return CannotRead(path, noun, error);
  if (bytes.size() > kMaxFileBytes) {
    return Location{path}.Error("is larger than 1 MiB, the limit for a ", noun);
  }
  bytes.shrink_to_fit();
  return bytes;
}

}  // namespace muster::cluster
