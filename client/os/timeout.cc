#include "client/os/timeout.h"

#include <cmath>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "cluster/spec/diagnostic.h"
#include "cluster/spec/environment.h"
#include "collectives/base/limits.h"

namespace muster::client {

absl::StatusOr<absl::Duration> ParseTimeout(absl::string_view text,
                                            absl::string_view origin) {
  absl::Duration timeout;
  if (double seconds = 0;
      absl::SimpleAtod(text, &seconds) && !std::isnan(seconds)) {
    timeout = absl::Seconds(seconds);
  } else if (!absl::ParseDuration(text, &timeout)) {
    timeout = absl::ZeroDuration();
  }
  if (timeout > absl::ZeroDuration()) return timeout;
  return absl::InvalidArgumentError(absl::StrCat(
      origin, " must be a positive time, such as 30s, 2m or 1.5, not ",
      cluster::Quoted(text), "."));
}

absl::StatusOr<absl::Duration> DefaultTimeout() {
  const std::string text = cluster::GetVariable("MUSTER_TIMEOUT");
  if (text.empty()) return collectives::kDefaultTimeout;
  return ParseTimeout(text, "MUSTER_TIMEOUT");
}

absl::StatusOr<absl::Duration> TimeoutOrDefault(
    std::optional<absl::Duration> given) {
  absl::StatusOr<absl::Duration> timeout = given ? *given : DefaultTimeout();
  if (timeout.ok() && *timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("The timeout is not positive.");
  }
  return timeout;
}

}  // namespace muster::client
