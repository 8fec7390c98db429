#include "server/monitoring/metrics_address.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/status_macros.h"

namespace muster::server {
namespace {

constexpr char kInsecureMetrics[] = "MUSTER_INSECURE_METRICS";

// The workers of a local cluster inherit one environment, and cannot all have
// its port.
int WorkersBeforeOnLoopback(const cluster::ClusterSpec& spec, int index) {
  return static_cast<int>(std::count_if(
      spec.workers.begin(), spec.workers.begin() + index,
      [](const auto& worker) { return worker.address.IsLoopback(); }));
}

}  // namespace

absl::StatusOr<std::optional<cluster::Address>> ChooseMetricsAddress(
    const MetricsFlags& flags, const cluster::Environment& environment,
    const cluster::ClusterSpec& spec, int index) {
  const bool inherited = flags.address.empty();
  const cluster::Location origin = {inherited ? "MUSTER_METRICS" : "--metrics"};
  const std::string text =
      inherited ? environment.Get("MUSTER_METRICS") : flags.address;
  const bool is_worker = index >= 0;
  if (text.empty() || (inherited && !is_worker)) return std::nullopt;
  if (!is_worker) return origin.Error("only workers have metrics.");

  const bool bare = std::all_of(text.begin(), text.end(), absl::ascii_isdigit);
  absl::StatusOr<cluster::Address> address =
      cluster::Address::Parse(absl::StrCat(bare ? "127.0.0.1:" : "", text));
  if (!address.ok()) {
    return origin.Error(cluster::Quoted(text), " is neither a port, such as ",
                        "9464, nor HOST:PORT: ", address.status().message());
  }
  if (address->host == "localhost") address->host = "127.0.0.1";
  if (inherited) address->port += WorkersBeforeOnLoopback(spec, index);
  if (address->port > cluster::Address::kMaxPort) {
    return origin.Error("each worker of a local cluster takes the next port, ",
                        "and ", address->port, " is past the last.");
  }
  MUSTER_ASSIGN_OR_RETURN(const bool insecure,
                          flags.insecure || !environment.Has(kInsecureMetrics)
                              ? flags.insecure
                              : environment.GetSwitch(kInsecureMetrics));
  if (!address->IsLoopback() && !insecure) {
    return origin.Error(
        address->ToString(),
        " is beyond loopback, and metrics are plain HTTP, without TLS or a "
        "token: anyone who reaches the port could read the names of groups and "
        "the sizes and times of calls. To allow that, add --insecure-metrics "
        "or set MUSTER_INSECURE_METRICS=1.");
  }
  return *address;
}

}  // namespace muster::server
