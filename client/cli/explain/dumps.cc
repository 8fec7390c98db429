#include "client/cli/explain/dumps.h"

#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "collectives/base/errors.h"

namespace muster::cli {
namespace {

namespace fs = std::filesystem;
using collectives::Invalid;

constexpr int kNewestVersion = 1;
constexpr absl::string_view kByteOrderMark = "\xEF\xBB\xBF";
// Dumps with different errors belong together if they are this close in time.
constexpr absl::Duration kOneFailure = absl::Minutes(1);

absl::Time TimeOf(const v1::Dump& dump) {
  absl::Time time;
  return absl::ParseTime(absl::RFC3339_full, dump.time(), &time, nullptr)
             ? time
             : absl::UnixEpoch();
}

absl::StatusOr<v1::Dump> ReadDump(const fs::path& path) {
  std::ifstream file(path);
  if (!file) return absl::ErrnoToStatus(errno, "it cannot be read");
  const std::string text(std::istreambuf_iterator<char>(file), {});
  const auto json =
      nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (json.is_discarded()) return Invalid("it is no JSON, or is cut short");
  if (!json.contains("version") || !json["version"].is_number_integer())
    return Invalid("it is no dump, as it has no version");
  if (json["version"] != kNewestVersion) {
    return Invalid("its format has the version ", json["version"].dump(),
                   ", and this muster reads version ", kNewestVersion);
  }
  v1::Dump dump;
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  if (!JsonStringToMessage(std::string(absl::StripPrefix(text, kByteOrderMark)),
                           &dump, options)
           .ok() ||
      !dump.has_error() || dump.status().groups().empty()) {
    return Invalid("its fields are not those of a dump");
  }
  return dump;
}

absl::StatusOr<std::vector<fs::path>> ListDumps(const std::string& path) {
  std::error_code error;
  if (fs::is_regular_file(path, error)) return std::vector<fs::path>{path};
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator
           entry(path, fs::directory_options::skip_permission_denied, error),
       end;
       !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    std::error_code ignored;
    if (name.starts_with("muster-") && name.ends_with(".json") &&
        entry->is_regular_file(ignored)) {
      files.push_back(entry->path());
    }
  }
  if (error) return absl::ErrnoToStatus(error.value(), "Cannot read " + path);
  std::ranges::sort(files);
  return files;
}

// For one that is no newer than the failure's others.
bool BelongsTo(const v1::Dump& dump, const Failure& failure) {
  const auto is_of_its_worker = [&](const v1::Dump& other) {
    return other.status().task() == dump.status().task();
  };
  const auto has_its_error = [&](const v1::Dump& other) {
    return other.error().message() == dump.error().message();
  };
  return dump.status().groups(0).key() ==
             failure.dumps.front().status().groups(0).key() &&
         std::ranges::none_of(failure.dumps, is_of_its_worker) &&
         (failure.time - TimeOf(dump) < kOneFailure ||
          std::ranges::any_of(failure.dumps, has_its_error));
}

// A break takes the place of a mismatch, and a loss mostly follows from another
// failure. Hosts' clocks decide only the rest.
auto PrecedenceOf(const v1::Dump& dump) {
  return std::tuple(
      !dump.broke(),
      dump.error().code() == static_cast<int>(absl::StatusCode::kUnavailable),
      TimeOf(dump));
}

}  // namespace

absl::StatusOr<DumpFolder> ReadDumps(const std::string& path) {
  const absl::StatusOr<std::vector<fs::path>> files = ListDumps(path);
  if (!files.ok()) return files.status();
  DumpFolder folder;
  std::vector<v1::Dump> dumps;
  for (const fs::path& file : *files) {
    absl::StatusOr<v1::Dump> dump = ReadDump(file);
    if (dump.ok()) {
      dumps.push_back(*std::move(dump));
    } else {
      folder.problems.push_back(absl::StrCat(
          "Leaving out ", file.string(), ": ", dump.status().message(), "."));
    }
  }
  std::ranges::stable_sort(dumps, std::greater(), TimeOf);
  for (v1::Dump& dump : dumps) {
    auto failure = std::ranges::find_if(
        folder.failures,
        [&](const Failure& each) { return BelongsTo(dump, each); });
    if (failure == folder.failures.end())
      failure = folder.failures.insert(failure, {TimeOf(dump)});
    failure->dumps.push_back(std::move(dump));
  }
  for (Failure& failure : folder.failures)
    std::ranges::stable_sort(failure.dumps, {}, PrecedenceOf);
  return folder;
}

}  // namespace muster::cli
