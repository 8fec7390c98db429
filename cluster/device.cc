#include "cluster/device.h"

#include <optional>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cluster/diagnostic.h"

namespace muster::cluster {
namespace {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// "cpu:1", from that, "CPU:1", "/cpu:1" or "/device:CPU:1".
std::string LocalName(absl::string_view text) {
  const std::string lower =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  return std::string(
      absl::StripPrefix(absl::StripPrefix(lower, "/"), "device:"));
}

absl::Status RefuseGpu(absl::string_view name) {
  if (!absl::StartsWith(name, "gpu") && !absl::StartsWith(name, "cuda")) {
    return absl::OkStatus();
  }
  return absl::UnimplementedError(
      absl::StrCat("device ", Quoted(name),
                   " is a GPU, and only CPU devices are supported"));
}

std::optional<int> CpuSlot(absl::string_view name) {
  int slot = 0;
  if (absl::ConsumePrefix(&name, "cpu:") && absl::SimpleAtoi(name, &slot) &&
      slot >= 0) {
    return slot;
  }
  return std::nullopt;
}

absl::StatusOr<int> CountNamedDevices(absl::string_view text) {
  std::set<int> slots;
  for (const absl::string_view item :
       absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const std::string name = LocalName(item);
    if (absl::Status gpu = RefuseGpu(name); !gpu.ok()) return gpu;
    const std::optional<int> slot = CpuSlot(name);
    if (!slot) {
      return Invalid(
          "devices ", Quoted(text),
          " must be a count, such as 4, or names, such as cpu:0,cpu:1");
    }
    if (!slots.insert(*slot).second) {
      return Invalid("devices ", Quoted(text), " names cpu:", *slot, " twice");
    }
  }
  int count = 0;
  for (const int slot : slots) {
    if (slot != count) {
      return Invalid("devices ", Quoted(text), " leaves out cpu:", count,
                     "; devices are numbered from 0 without gaps");
    }
    ++count;
  }
  return count;
}

}  // namespace

absl::StatusOr<int> ParseDeviceList(absl::string_view text) {
  int count = 0;
  if (!absl::SimpleAtoi(text, &count)) {
    const absl::StatusOr<int> named = CountNamedDevices(text);
    if (!named.ok()) return named.status();
    count = *named;
  }
  if (count < 1 || count > kMaxDevicesPerWorker) {
    return Invalid("a worker has 1 to ", kMaxDevicesPerWorker, " devices, not ",
                   count);
  }
  return count;
}

absl::StatusOr<int> ParseDevice(absl::string_view text, const Task& task,
                                int devices) {
  const auto missing = [&] {
    return Invalid(
        task.ToString(), " has no device ", Quoted(text), "; it has cpu:0",
        devices > 1 ? absl::StrCat(" to cpu:", devices - 1) : " only");
  };
  absl::string_view local = absl::StripAsciiWhitespace(text);
  if (absl::StartsWith(local, "/job:")) {
    const size_t slash = local.rfind('/');
    const absl::StatusOr<Task> owner = Task::Parse(local.substr(0, slash));
    if (!owner.ok() || *owner != task) return missing();
    local.remove_prefix(slash);
  }
  const std::string name = LocalName(local);
  if (absl::Status gpu = RefuseGpu(name); !gpu.ok()) return gpu;
  int slot = 0;
  if (!absl::SimpleAtoi(name, &slot)) slot = CpuSlot(name).value_or(-1);
  if (slot < 0 || slot >= devices) return missing();
  return slot;
}

std::string FullDeviceName(const Task& task, int device) {
  return absl::StrCat("/job:", task.job, "/replica:0/task:", task.index,
                      "/device:CPU:", device);
}

std::string ShortDeviceName(const Task& task, int device) {
  return absl::StrCat(task.ToString(), " CPU:", device);
}

}  // namespace muster::cluster
