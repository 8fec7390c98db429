// Environment variables, in which an empty one counts as unset. A plain value.
//
// Every flag and option that says where a cluster is, or how it is protected,
// stands for a variable and takes effect by replacing it here. So there is one
// order of precedence, and a child process is configured by `changes`.

#pragma once

#include <map>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace muster::cluster {

std::string HostName();

class Environment {
 public:
  using Variables = std::map<std::string, std::string>;

  static Environment OfThisProcess();

  explicit Environment(Variables variables, std::string host_name = "")
      : variables_(std::move(variables)), host_name_(std::move(host_name)) {}

  bool Has(const std::string& name) const { return !Get(name).empty(); }
  // Without white space round it.
  std::string Get(const std::string& name) const;
  // The errors name the variable. One that is unset is an error too.
  absl::StatusOr<int> GetNumber(const std::string& name, int least,
                                int most) const;
  absl::StatusOr<bool> GetSwitch(const std::string& name) const;

  void Set(const std::string& name, const std::string& value);
  // As Set, unless `value` is empty, as that of a flag that was not given is.
  void Override(const std::string& name, const std::string& value);
  // What has been Set.
  const Variables& changes() const { return changes_; }

  const std::string& host_name() const { return host_name_; }

 private:
  Variables variables_;
  Variables changes_;
  std::string host_name_;
};

// One variable of this process.
inline std::string GetVariable(const std::string& name) {
  return Environment::OfThisProcess().Get(name);
}

// A job that the caller describes itself, as the PyTorch backend does from its
// store. What launchers have left in the environment must then be ignored, in
// this process and in the daemon that it starts.
//
// It lists the names of the caller's variables, with commas between them. While
// it is set, an Environment shows only those and muster's own settings.
inline constexpr char kGivenVariables[] = "MUSTER_GIVEN_VARIABLES";

}  // namespace muster::cluster
