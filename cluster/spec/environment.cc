#include "cluster/spec/environment.h"

#include <unistd.h>

#include <array>
#include <climits>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "cluster/spec/diagnostic.h"

namespace muster::cluster {
namespace {

bool IsHidden(const std::string& name,
              const Environment::Variables& variables) {
  const auto given = variables.find(kGivenVariables);
  return given != variables.end() && !given->second.empty() &&
         !name.starts_with("MUSTER_") &&
         !absl::StrContains(absl::StrCat(",", given->second, ","),
                            absl::StrCat(",", name, ","));
}

}  // namespace

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> host = {};
  gethostname(host.data(), host.size() - 1);
  return host.data();
}

Environment Environment::OfThisProcess() {
  Variables variables;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::pair<std::string, std::string> variable =
        absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    variables.insert(variable);
  }
  return Environment(std::move(variables), HostName());
}

std::string Environment::Get(const std::string& name) const {
  const auto found = variables_.find(name);
  if (found == variables_.end() || IsHidden(name, variables_)) return "";
  // Kubernetes gives every pod such a one if a Service is called "muster".
  if (name == "MUSTER_PORT" && found->second.starts_with("tcp://")) return "";
  return std::string(absl::StripAsciiWhitespace(found->second));
}

absl::StatusOr<int> Environment::GetNumber(const std::string& name, int least,
                                           int most) const {
  const std::string text = Get(name);
  if (int number = 0;
      absl::SimpleAtoi(text, &number) && number >= least && number <= most) {
    return number;
  }
  return absl::InvalidArgumentError(
      absl::StrCat(name, " must be a whole number from ", least, " to ", most,
                   ", but is ", text.empty() ? "not set" : Quoted(text)));
}

absl::StatusOr<bool> Environment::GetSwitch(const std::string& name) const {
  if (bool on = false; absl::SimpleAtob(Get(name), &on)) return on;
  return absl::InvalidArgumentError(
      absl::StrCat(name, " must be 1 or 0, but is ", Quoted(Get(name))));
}

void Environment::Set(const std::string& name, const std::string& value) {
  variables_[name] = changes_[name] = value;
}

void Environment::Override(const std::string& name, const std::string& value) {
  if (!value.empty()) Set(name, value);
}

}  // namespace muster::cluster
