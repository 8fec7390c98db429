#include "cluster/spec/devices.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "cluster/spec/device.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/status_macros.h"

namespace muster::cluster {
namespace {

absl::StatusOr<Devices> ParseNames(absl::string_view text) {
  const auto invalid = [text](const auto&... complaint) {
    return absl::InvalidArgumentError(
        absl::StrCat("devices ", Quoted(text), " ", complaint...));
  };
  std::vector<int> cpus;
  std::vector<int> gpus;
  for (const absl::string_view item :
       absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const DeviceName name = DeviceName::Parse(item).value_or(DeviceName());
    MUSTER_RETURN_IF_ERROR(name.CheckSupported());
    if (!name.index || name.job || name.task || !absl::StrContains(item, ":")) {
      return invalid(
          "must be a count, such as 4, or names, such as gpu:0,gpu:1");
    }
    const bool is_gpu = name.type == "GPU";
    std::vector<int>& indices = is_gpu ? gpus : cpus;
    const auto place =
        std::lower_bound(indices.begin(), indices.end(), *name.index);
    if (place != indices.end() && *place == *name.index) {
      return invalid("names ", is_gpu ? "gpu:" : "cpu:", *name.index, " twice");
    }
    indices.insert(place, *name.index);
    if (indices.size() > kMaxDevicesPerWorker) break;
  }
  for (int slot = 0; slot < std::ssize(cpus); ++slot) {
    if (cpus[slot] == slot) continue;
    return invalid("leaves out cpu:", slot,
                   "; CPUs are numbered from 0 without gaps");
  }
  return Devices(static_cast<int>(cpus.size()), std::move(gpus));
}

}  // namespace

absl::StatusOr<Devices> Devices::Parse(absl::string_view text) {
  int count = 0;
  MUSTER_ASSIGN_OR_RETURN(Devices devices, absl::SimpleAtoi(text, &count)
                                               ? Devices(count)
                                               : ParseNames(text));
  MUSTER_RETURN_IF_ERROR(devices.Validate());
  return devices;
}

absl::Status Devices::Validate() const {
  const int64_t count = cpus + std::ssize(gpus);
  if (cpus < 0 || count < 1 || count > kMaxDevicesPerWorker) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a worker has 1 to ", kMaxDevicesPerWorker, " devices, not ", count));
  }
  if ((!gpus.empty() && gpus.front() < 0) ||
      std::adjacent_find(gpus.begin(), gpus.end(), std::greater_equal()) !=
          gpus.end()) {
    return absl::InvalidArgumentError("a worker's GPUs are out of order");
  }
  return absl::OkStatus();
}

std::string Devices::NameOf(int slot) const {
  const std::optional<int> gpu = GpuAt(slot);
  return absl::StrCat(gpu ? "gpu:" : "cpu:", gpu.value_or(slot));
}

std::string Devices::ToString() const {
  if (gpus.empty()) return absl::StrCat(cpus);
  std::string text;
  for (int slot = 0; slot < size(); ++slot) {
    absl::StrAppend(&text, slot == 0 ? "" : ",", NameOf(slot));
  }
  return text;
}

}  // namespace muster::cluster
