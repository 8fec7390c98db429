// Reads a launcher's variables one after another and keeps the first error,
// after which it returns values that are harmless. Thread-compatible.

#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cluster/discovery/discovery.h"
#include "cluster/spec/address.h"
#include "cluster/spec/diagnostic.h"
#include "cluster/spec/environment.h"

namespace muster::cluster {

class VariableReader {
 public:
  explicit VariableReader(const Environment& environment)
      : environment_(environment) {}

  int Number(const char* name, int least, int most) {
    const absl::StatusOr<int> number =
        environment_.GetNumber(name, least, most);
    status_.Update(number.status());
    return number.value_or(least);
  }
  int NumberOr(const char* name, int least, int most, int otherwise) {
    return environment_.Has(name) ? Number(name, least, most) : otherwise;
  }

  // `host` comes from the variable `name`, and may be a bare IPv6 address.
  Address HostAt(const char* name, const std::string& host, int port) {
    const bool bare = absl::StrContains(host, ':') && host.front() != '[';
    return Take(name, Address::Parse(absl::StrCat(bare ? "[" : "", host,
                                                  bare ? "]:" : ":", port)));
  }

  template <typename T>
  T Take(const char* name, absl::StatusOr<T> value) {
    if (value.ok()) return *std::move(value);
    status_.Update(Location{name}.Prefix(value.status()));
    return {};
  }

  template <typename... Parts>
  void Require(bool condition, const Parts&... complaint) {
    if (condition) return;
    status_.Update(absl::InvalidArgumentError(absl::StrCat(complaint...)));
  }

  const Environment& environment() const { return environment_; }
  const absl::Status& status() const { return status_; }
  absl::StatusOr<Discovery> Finish(Discovery found) const {
    if (!status_.ok()) return status_;
    return found;
  }

 private:
  const Environment& environment_;
  absl::Status status_;
};

// A cluster's name, from what a launcher calls the job.
inline std::string ClusterNameFor(absl::string_view launcher,
                                  absl::string_view job) {
  constexpr size_t kMostBytes = 100;
  std::string name(job.substr(0, kMostBytes));
  std::replace_if(
      name.begin(), name.end(), [](char c) { return !absl::ascii_isgraph(c); },
      '-');
  return absl::StrCat(launcher, name.empty() ? "" : "-", name);
}

}  // namespace muster::cluster
