// Any environment, one NAME=VALUE to a line, gives either an error or a cluster
// in which everything that a daemon indexes by is in range.

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <utility>

#include "absl/strings/str_split.h"
#include "cluster/discovery/discovery.h"

namespace {

using muster::cluster::Discovery;
using muster::cluster::Launch;

bool IsSound(const Launch& launch) {
  if (launch.rank < 0 || launch.rank >= launch.size || launch.local_rank < 0 ||
      launch.local_rank >= launch.local_size ||
      launch.local_size > muster::cluster::kMaxDevicesPerWorker) {
    return false;
  }
  if (!launch.enrollment || launch.enrollment->first_rank != 0) return true;
  // A first worker that refused itself would wait for ever.
  return muster::cluster::Registry(*launch.enrollment, launch.consecutive)
      .Add(*launch.enrollment)
      .ok();
}

bool IsSound(const Discovery& found) {
  const auto& spec = found.spec;
  return !spec.workers.empty() &&
         spec.workers.size() <= muster::cluster::kMaxWorkers &&
         muster::cluster::Address::Parse(spec.workers[0].address.ToString())
             .ok() &&
         spec.devices.Validate().ok() &&
         (!spec.task || !spec.task->InGroup() ||
          spec.IndexOf(*spec.task).ok()) &&
         (!found.launch || IsSound(*found.launch));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  muster::cluster::Environment environment({}, "host-0");
  for (const absl::string_view line : absl::StrSplit(
           absl::string_view(reinterpret_cast<const char*>(data), size),
           '\n')) {
    const std::pair<std::string, std::string> variable =
        absl::StrSplit(line, absl::MaxSplits('=', 1));
    environment.Set(variable.first, variable.second);
  }
  // No file is to be opened. cluster_file_fuzzer has their contents.
  environment.Set("MUSTER_CLUSTER", "");

  const auto found = muster::cluster::Discover(environment);
  if (!found.ok()) return 0;
  found->FindSelf(environment).IgnoreError();
  if (!IsSound(*found)) std::abort();
  return 0;
}
