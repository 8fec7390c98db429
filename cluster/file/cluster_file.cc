#include "cluster/file/cluster_file.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <iterator>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "cluster/file/document.h"
#include "cluster/file/job_table.h"
#include "cluster/file/text_encoding.h"
#include "cluster/spec/devices.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/status_macros.h"

namespace muster::cluster {
namespace {

using Kind = Node::Kind;

constexpr absl::string_view kKeys[] = {
    "cluster", "name", "task", "devices", "resolver", "etcd",
    "heartbeat_timeout", "tuning", "security",
    // TF_CONFIG's, which are ignored.
    "rpc_layer", "session_master", "environment", "job"};
constexpr absl::string_view kSettingKeys[] = {
    "name", "devices", "etcd", "heartbeat_timeout", "tuning", "security"};
constexpr absl::string_view kTuningKeys[] = {"segment_bytes", "inline_bytes",
                                             "fan_out"};
constexpr absl::string_view kSecurityKeys[] = {
    "tls_dir", "token_file", "etcd_tls_dir", "insecure", "socket_users"};

constexpr size_t kMaxNameBytes = 128;
constexpr size_t kMaxPathBytes = 4095;
constexpr absl::Duration kMinHeartbeatTimeout = absl::Milliseconds(200);
constexpr absl::Duration kMaxHeartbeatTimeout = absl::Hours(1);
constexpr int64_t kMinSegmentBytes = 16;
constexpr int64_t kKiB = 1024;
constexpr int64_t kMiB = 1024 * kKiB;

// Each Read function leaves its output alone if the key is absent.

absl::Status ReadLine(const Node* node, size_t most, std::string& line) {
  if (node == nullptr) return absl::OkStatus();
  const std::string& text = node->text;
  // Escapes in a quoted string can spell what decoding would have refused.
  const absl::StatusOr<std::string> decoded = DecodeText(text, "");
  if (text.empty() || text.size() > most || !decoded.ok() || *decoded != text ||
      std::any_of(text.begin(), text.end(), absl::ascii_iscntrl)) {
    return node->where.Error(node->key.empty() ? "an item" : node->key,
                             " must be one line of 1 to ", most,
                             " bytes of plain text, not ", node->Describe());
  }
  line = text;
  return absl::OkStatus();
}

absl::Status ReadDevices(const Node* node, Devices& devices) {
  if (node == nullptr) return absl::OkStatus();
  const auto wrong_form = [](const Node& found) {
    return found.where.Error(
        "devices must be a count, such as 4, or names, such as [gpu:0, gpu:1], "
        "not ",
        found.Describe());
  };
  if (node->kind == Kind::kMap) return wrong_form(*node);
  std::string text(node->WholeNumber());
  for (const Node& item : node->children) {
    // "[4]" could be a count or a slot.
    if (!absl::StrContains(item.text, ":")) return wrong_form(item);
    absl::StrAppend(&text, text.empty() ? "" : ",", item.text);
  }
  const absl::StatusOr<Devices> parsed = Devices::Parse(text);
  if (!parsed.ok()) return node->where.Prefix(parsed.status());
  devices = *parsed;
  return absl::OkStatus();
}

absl::Status ReadEtcd(const Node* node, ClusterSpec& spec) {
  if (node == nullptr) return absl::OkStatus();
  for (const Node& item : node->kind == Kind::kList
                              ? absl::MakeConstSpan(node->children)
                              : absl::MakeConstSpan(node, 1)) {
    if (item.kind != Kind::kScalar) {
      return item.where.Error(
          "etcd must list addresses with no space after the colon, as in "
          "[node-a:2379, node-b:2379], but has ",
          item.Describe());
    }
    const auto members = EtcdMember::ParseAll(item.text);
    if (!members.ok()) return item.where.Prefix(members.status());
    spec.etcd.insert(spec.etcd.end(), members->begin(), members->end());
  }
  if (spec.etcd.empty() || !spec.resolver) return absl::OkStatus();
  return node->where.Error(
      "with etcd the workers elect their resolver; remove \"resolver\" or "
      "\"etcd\"");
}

struct Quantity {
  absl::string_view number;
  absl::string_view unit;
};

Quantity SplitUnit(absl::string_view text) {
  const size_t end =
      std::min(text.find_first_not_of("0123456789."), text.size());
  return {text.substr(0, end), absl::StripAsciiWhitespace(text.substr(end))};
}

absl::Status ReadHeartbeatTimeout(const Node* node, absl::Duration& timeout) {
  if (node == nullptr) return absl::OkStatus();
  const auto [number, unit] = SplitUnit(node->text);
  double seconds = 0;
  bool parsed =
      absl::SimpleAtod(node->text, &seconds) && std::isfinite(seconds);
  if (parsed) {
    timeout = absl::Seconds(seconds);
  } else {
    parsed = absl::ParseDuration(absl::StrCat(number, unit), &timeout);
  }
  if (!parsed || timeout < kMinHeartbeatTimeout ||
      timeout > kMaxHeartbeatTimeout) {
    return node->where.Error(
        "heartbeat_timeout must be from 200ms to 1h, written as 5s, 500ms or a "
        "number of seconds, not ",
        node->Describe());
  }
  return absl::OkStatus();
}

absl::Status ReadBytes(const Node* node, int64_t least, int64_t& bytes) {
  if (node == nullptr) return absl::OkStatus();
  const auto [number, unit] = SplitUnit(node->WholeNumber());
  int64_t scale = 0;
  if (unit.empty() || unit == "B") scale = 1;
  if (absl::EqualsIgnoreCase(unit, "KiB")) scale = kKiB;
  if (absl::EqualsIgnoreCase(unit, "MiB")) scale = kMiB;
  int32_t count = 0;
  if (scale == 0 || !absl::SimpleAtoi(number, &count) ||
      count * scale < least || count * scale > Tuning::kMaxBytes) {
    return node->where.Error(
        node->key, " must be from ", least,
        " to 1MiB, written as a whole number of bytes, KiB or MiB, not ",
        node->Describe());
  }
  bytes = count * scale;
  return absl::OkStatus();
}

absl::Status ReadTuning(const Node* node, Tuning& tuning) {
  if (node == nullptr) return absl::OkStatus();
  absl::Status status = node->CheckKeys("key", kTuningKeys);
  status.Update(ReadBytes(node->Find("segment_bytes"), kMinSegmentBytes,
                          tuning.segment_bytes));
  status.Update(ReadBytes(node->Find("inline_bytes"), 0, tuning.inline_bytes));
  if (const Node* fan_out = node->Find("fan_out");
      fan_out != nullptr &&
      (!absl::SimpleAtoi(fan_out->WholeNumber(), &tuning.fan_out) ||
       tuning.fan_out < 2 || tuning.fan_out > kMaxWorkers)) {
    status.Update(
        fan_out->where.Error("fan_out must be a whole number from 2 to ",
                             kMaxWorkers, ", not ", fan_out->Describe()));
  }
  return status;
}

absl::Status ReadUsers(const Node* node, std::vector<std::string>& users) {
  if (node == nullptr) return absl::OkStatus();
  absl::Status status;
  for (const Node& item : node->kind == Kind::kList
                              ? absl::MakeConstSpan(node->children)
                              : absl::MakeConstSpan(node, 1)) {
    status.Update(ReadLine(&item, kMaxNameBytes, users.emplace_back()));
  }
  return status;
}

absl::Status ReadSecurity(const Node* node, Security& security) {
  if (node == nullptr) return absl::OkStatus();
  absl::Status status = node->CheckKeys("key", kSecurityKeys);
  status.Update(
      ReadLine(node->Find("tls_dir"), kMaxPathBytes, security.tls_dir));
  status.Update(
      ReadLine(node->Find("token_file"), kMaxPathBytes, security.token_file));
  status.Update(ReadLine(node->Find("etcd_tls_dir"), kMaxPathBytes,
                         security.etcd_tls_dir));
  status.Update(ReadUsers(node->Find("socket_users"), security.socket_users));
  if (const Node* insecure = node->Find("insecure");
      insecure != nullptr &&
      !absl::SimpleAtob(insecure->text, &security.insecure)) {
    status.Update(insecure->where.Error("insecure must be true or false, not ",
                                        insecure->Describe()));
  }
  return status;
}

absl::StatusOr<ClusterSpec> ReadSettings(const Node& root, ClusterSpec spec) {
  absl::Status status = ReadLine(root.Find("name"), kMaxNameBytes, spec.name);
  status.Update(ReadDevices(root.Find("devices"), spec.devices));
  status.Update(ReadEtcd(root.Find("etcd"), spec));
  status.Update(ReadHeartbeatTimeout(root.Find("heartbeat_timeout"),
                                     spec.heartbeat_timeout));
  status.Update(ReadTuning(root.Find("tuning"), spec.tuning));
  status.Update(ReadSecurity(root.Find("security"), spec.security));
  if (!status.ok()) return status;
  return spec;
}

std::string YamlString(absl::string_view text) {
  return absl::StrCat(
      "\"", absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\"", "\\\""}}), "\"");
}

std::string FormatSecurity(const Security& security) {
  std::string text;
  for (const auto& [key, path] : {std::pair("tls_dir", &security.tls_dir),
                                  {"token_file", &security.token_file},
                                  {"etcd_tls_dir", &security.etcd_tls_dir}}) {
    if (!path->empty())
      absl::StrAppend(&text, "  ", key, ": ", YamlString(*path), "\n");
  }
  if (security.insecure) text += "  insecure: true\n";
  if (!security.socket_users.empty()) text += "  socket_users:\n";
  for (const std::string& user : security.socket_users) {
    absl::StrAppend(&text, "    - ", YamlString(user), "\n");
  }
  return text.empty() ? text : "security:\n" + text;
}

}  // namespace

absl::StatusOr<ClusterSpec> ParseClusterFile(absl::string_view bytes,
                                             absl::string_view origin) {
  MUSTER_ASSIGN_OR_RETURN(const Node root, ParseDocument(bytes, origin));
  if (root.kind == Kind::kNull) {
    return Location{origin}.Error(
        "is empty; list the workers, as in cluster: {worker: [node-a:7070]}");
  }
  if (const Node* sparse = root.Find("sparseCluster")) {
    return sparse->where.Error(
        "sparseCluster lacks the full list of workers; list them all under "
        "\"cluster\" instead");
  }
  MUSTER_RETURN_IF_ERROR(root.CheckKeys("key", kKeys));
  absl::StatusOr<ClusterSpec> spec = ReadJobTable(root);
  return spec.ok() ? ReadSettings(root, *std::move(spec)) : spec;
}

bool SaysAnything(absl::string_view bytes) {
  const absl::StatusOr<Node> root = ParseDocument(bytes, "");
  if (!root.ok() || !root->CheckKeys("key", kKeys).ok()) return true;
  return HasJobTable(*root) ||
         std::any_of(
             std::begin(kSettingKeys), std::end(kSettingKeys),
             [&](absl::string_view key) { return root->Find(key) != nullptr; });
}

bool HoldsOnlySettings(absl::string_view bytes) {
  const absl::StatusOr<Node> root = ParseDocument(bytes, "");
  return root.ok() && root->kind == Kind::kMap && !HasJobTable(*root);
}

absl::StatusOr<ClusterSpec> ParseSettings(absl::string_view bytes,
                                          absl::string_view origin,
                                          ClusterSpec spec) {
  MUSTER_ASSIGN_OR_RETURN(const Node root, ParseDocument(bytes, origin));
  MUSTER_RETURN_IF_ERROR(root.CheckKeys("key", kKeys));
  return ReadSettings(root, std::move(spec));
}

void AnchorPaths(const std::string& path, Security& security) {
  // A pipe is in no folder.
  std::error_code ignored;
  const std::filesystem::path folder =
      std::filesystem::is_regular_file(path, ignored) &&
              !path.starts_with("/dev/")
          ? std::filesystem::path(path).parent_path()
          : "";
  for (std::string* named :
       {&security.tls_dir, &security.token_file, &security.etcd_tls_dir}) {
    if (!named->empty())
      *named = std::filesystem::absolute(folder / *named, ignored);
  }
}

std::string FormatClusterFile(const ClusterSpec& spec) {
  std::string text =
      absl::StrCat("name: ", YamlString(spec.name), "\ncluster:\n");
  absl::string_view job;
  for (const WorkerSpec& worker : spec.workers) {
    if (worker.task.job != job)
      absl::StrAppend(&text, "  ", worker.task.job, ":\n");
    job = worker.task.job;
    absl::StrAppend(&text, "    - ", YamlString(worker.address.ToString()),
                    "\n");
  }
  if (spec.resolver) {
    absl::StrAppend(&text, "resolver: ", YamlString(spec.resolver->ToString()),
                    "\n");
  }
  if (!spec.etcd.empty()) text += "etcd:\n";
  for (const EtcdMember& member : spec.etcd)
    absl::StrAppend(&text, "  - ", YamlString(member.ToString()), "\n");
  if (spec.task) {
    absl::StrAppend(&text, "task: {type: ", spec.task->job,
                    ", index: ", spec.task->index, "}\n");
  }
  absl::StrAppend(
      &text, "devices: ", spec.devices.ToString(),
      "\nheartbeat_timeout: ", absl::FormatDuration(spec.heartbeat_timeout),
      "\ntuning:\n  segment_bytes: ", spec.tuning.segment_bytes,
      "\n  inline_bytes: ", spec.tuning.inline_bytes,
      "\n  fan_out: ", spec.tuning.fan_out, "\n",
      FormatSecurity(spec.security));
  return text;
}

}  // namespace muster::cluster
