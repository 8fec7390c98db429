#include "cluster/device.h"

#include <optional>
#include <set>
#include <utility>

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

bool ParseIndex(absl::string_view text, std::optional<int>& index) {
  int value = 0;
  if (index || !absl::SimpleAtoi(text, &value) || value < 0) return false;
  index = value;
  return true;
}

// Takes what stands between two slashes, in lower case.
bool ParsePart(absl::string_view part, DeviceName& name) {
  if (part == "replica:0") return true;
  if (absl::ConsumePrefix(&part, "task:")) return ParseIndex(part, name.task);
  if (absl::ConsumePrefix(&part, "job:")) {
    return !std::exchange(name.job, std::string(part)) && !part.empty();
  }
  if (name.type) return false;
  absl::ConsumePrefix(&part, "device:");
  for (const absl::string_view type : {"cpu", "gpu", "cuda", "tpu"}) {
    if (!absl::ConsumePrefix(&part, type)) continue;
    name.type = type == "cuda" ? "GPU" : absl::AsciiStrToUpper(type);
    return part.empty() || part == ":*" ||
           (absl::ConsumePrefix(&part, ":") && ParseIndex(part, name.index));
  }
  name.type = "CPU";
  return ParseIndex(part, name.index);
}

absl::Status CheckIsCpu(const DeviceName& name, absl::string_view text) {
  if (name.type.value_or("CPU") == "CPU") return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrCat("device ", Quoted(text), " is a ", *name.type,
                   ", and only CPU devices are supported"));
}

absl::StatusOr<int> CountNamedDevices(absl::string_view text) {
  std::set<int> slots;
  for (const absl::string_view item :
       absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const DeviceName name = DeviceName::Parse(item).value_or(DeviceName());
    if (absl::Status cpu = CheckIsCpu(name, item); !cpu.ok()) return cpu;
    const std::optional<int> slot = name.index;
    if (!slot || name.job || name.task || !absl::StrContains(item, ":")) {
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

absl::StatusOr<DeviceName> DeviceName::Parse(absl::string_view text) {
  DeviceName name;
  for (const absl::string_view part : absl::StrSplit(
           absl::AsciiStrToLower(text), '/', absl::SkipWhitespace())) {
    if (ParsePart(absl::StripAsciiWhitespace(part), name)) continue;
    return Invalid(Quoted(text),
                   " is no device name, such as cpu:1 or "
                   "/job:worker/task:0/device:CPU:1");
  }
  return name;
}

DeviceName DeviceName::Within(const DeviceName& outer) const {
  return {job ? job : outer.job, task ? task : outer.task,
          type ? type : outer.type, index ? index : outer.index};
}

std::string DeviceName::Canonical(const Task& worker) const {
  const DeviceName full = Within({worker.job, worker.index, "CPU", 0});
  return absl::StrCat("/job:", *full.job, "/replica:0/task:", *full.task,
                      "/device:", *full.type, ":", *full.index);
}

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
  const DeviceName name = DeviceName::Parse(text).value_or(DeviceName());
  if (absl::Status cpu = CheckIsCpu(name, text); !cpu.ok()) return cpu;
  const int slot = name.index.value_or(0);
  if (name.type && slot < devices &&
      name.Canonical(task) == FullDeviceName(task, slot)) {
    return slot;
  }
  return Invalid(task.ToString(), " has no device ", Quoted(text),
                 "; it has cpu:0",
                 devices > 1 ? absl::StrCat(" to cpu:", devices - 1) : " only");
}

std::string FullDeviceName(const Task& task, int device) {
  return DeviceName{.index = device}.Canonical(task);
}

std::string ShortDeviceName(const Task& task, int device) {
  return absl::StrCat(task.ToString(), " CPU:", device);
}

}  // namespace muster::cluster
