#include "cluster/spec/device.h"

#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/status_macros.h"

namespace muster::cluster {
namespace {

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

// "cpu:0 to cpu:2, gpu:1".
std::string ListChoices(const Devices& devices) {
  if (devices.size() == 1) return devices.NameOf(0) + " only";
  std::vector<std::string> choices;
  if (devices.cpus == 1) choices.emplace_back("cpu:0");
  if (devices.cpus > 1)
    choices.push_back("cpu:0 to " + devices.NameOf(devices.cpus - 1));
  for (int slot = devices.cpus; slot < devices.size(); ++slot) {
    choices.push_back(devices.NameOf(slot));
  }
  return absl::StrJoin(choices, ", ");
}

}  // namespace

absl::StatusOr<DeviceName> DeviceName::Parse(absl::string_view text) {
  DeviceName name;
  for (const absl::string_view part : absl::StrSplit(
           absl::AsciiStrToLower(text), '/', absl::SkipWhitespace())) {
    if (ParsePart(absl::StripAsciiWhitespace(part), name)) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(text),
                     " is no device name, such as gpu:1 or "
                     "/job:worker/task:0/device:CPU:1"));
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

absl::Status DeviceName::CheckSupported() const {
  if (type != "TPU") return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrCat("device tpu:", index.value_or(0),
                   " is a TPU, and only CPUs and GPUs are supported"));
}

absl::StatusOr<int> ParseDevice(absl::string_view text, const Task& task,
                                const Devices& devices) {
  const DeviceName name = DeviceName::Parse(text).value_or(DeviceName());
  MUSTER_RETURN_IF_ERROR(name.CheckSupported());
  if (int slot = 0;
      absl::SimpleAtoi(text, &slot) && slot >= 0 && slot < devices.size()) {
    return slot;
  }
  const std::string wanted = name.type ? name.Canonical(task) : "";
  for (int slot = 0; slot < devices.size(); ++slot) {
    if (wanted == FullDeviceName(task, slot, devices.GpuAt(slot))) return slot;
  }
  return absl::InvalidArgumentError(
      absl::StrCat(task.ToString(), " has no device ", Quoted(text),
                   "; it has ", ListChoices(devices)));
}

std::string FullDeviceName(const Task& task, int slot, std::optional<int> gpu) {
  return DeviceName{.type = gpu ? "GPU" : "CPU", .index = gpu.value_or(slot)}
      .Canonical(task);
}

std::string ShortDeviceName(const Task& task, int slot,
                            std::optional<int> gpu) {
  return absl::StrCat(task.ToString(),
                      gpu ? " GPU:" : " CPU:", gpu.value_or(slot));
}

}  // namespace muster::cluster
