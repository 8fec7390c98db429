#include "cluster/cluster_file.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "cluster/devices.h"
#include "cluster/diagnostic.h"
#include "cluster/document.h"
#include "cluster/job_table.h"
#include "cluster/text_encoding.h"

namespace muster::cluster {
namespace {

using Kind = Node::Kind;

constexpr absl::string_view kKeys[] = {
    "cluster", "name", "task", "devices", "resolver", "heartbeat_timeout",
    "tuning",
    // TF_CONFIG's, which are ignored.
    "rpc_layer", "session_master", "environment", "job"};
constexpr absl::string_view kTuningKeys[] = {"segment_bytes", "inline_bytes"};

constexpr size_t kMaxNameBytes = 128;
constexpr absl::Duration kMinHeartbeatTimeout = absl::Milliseconds(200);
constexpr absl::Duration kMaxHeartbeatTimeout = absl::Hours(1);
constexpr int64_t kMinSegmentBytes = 16;
constexpr int64_t kKiB = 1024;
constexpr int64_t kMiB = 1024 * kKiB;

// Each Read function leaves its output alone if the key is absent.

absl::Status ReadName(const Node* node, std::string& name) {
  if (node == nullptr) return absl::OkStatus();
  const std::string& text = node->text;
  // Escapes in a quoted string can spell what decoding would have refused.
  const absl::StatusOr<std::string> decoded = DecodeText(text, "");
  if (text.empty() || text.size() > kMaxNameBytes || !decoded.ok() ||
      *decoded != text ||
      std::any_of(text.begin(), text.end(), absl::ascii_iscntrl)) {
    return node->where.Error("name must be one line of 1 to ", kMaxNameBytes,
                             " bytes of plain text, not ", node->Describe());
  }
  name = text;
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
  if (node->kind == Kind::kNull || node->kind == Kind::kMap)
    return wrong_form(*node);
  std::string text = node->text;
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
  const auto [number, unit] = SplitUnit(node->text);
  int64_t scale = 0;
  if (unit.empty() || unit == "B") scale = 1;
  if (absl::EqualsIgnoreCase(unit, "KiB")) scale = kKiB;
  if (absl::EqualsIgnoreCase(unit, "MiB")) scale = kMiB;
  int32_t count = 0;
  if (scale == 0 || !absl::SimpleAtoi(number, &count) ||
      count * scale < least || count * scale > kMiB) {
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
  return status;
}

std::string YamlString(absl::string_view text) {
  return absl::StrCat(
      "\"", absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\"", "\\\""}}), "\"");
}

absl::Status CannotRead(const std::string& path, int error) {
  absl::StatusCode code = absl::StatusCode::kInvalidArgument;
  if (error == ENOENT) code = absl::StatusCode::kNotFound;
  if (error == EACCES) code = absl::StatusCode::kPermissionDenied;
  return Location{path}.Prefix(
      {code, error == EISDIR ? "is a directory; name the cluster file inside it"
                             : "cannot read the cluster file: " +
                                   std::generic_category().message(error)});
}

}  // namespace

absl::StatusOr<ClusterSpec> ParseClusterFile(absl::string_view bytes,
                                             absl::string_view origin) {
  const absl::StatusOr<Node> root = ParseDocument(bytes, origin);
  if (!root.ok()) return root.status();
  if (root->kind == Kind::kNull) {
    return Location{origin}.Error(
        "is empty; list the workers, as in cluster: {worker: [node-a:7070]}");
  }
  if (const Node* sparse = root->Find("sparseCluster")) {
    return sparse->where.Error(
        "sparseCluster lacks the full list of workers; list them all under "
        "\"cluster\" instead");
  }
  absl::Status status = root->CheckKeys("key", kKeys);
  if (!status.ok()) return status;

  absl::StatusOr<ClusterSpec> spec = ReadJobTable(*root);
  if (!spec.ok()) return spec;
  status.Update(ReadName(root->Find("name"), spec->name));
  status.Update(ReadDevices(root->Find("devices"), spec->devices));
  status.Update(ReadHeartbeatTimeout(root->Find("heartbeat_timeout"),
                                     spec->heartbeat_timeout));
  status.Update(ReadTuning(root->Find("tuning"), spec->tuning));
  if (!status.ok()) return status;
  return spec;
}

absl::StatusOr<ClusterSpec> ReadClusterFile(const std::string& path) {
  // One byte past the limit tells a file that is too large, or endless.
  std::string bytes(kMaxDocumentBytes + 1, '\0');
  std::FILE* file = std::fopen(path.c_str(), "rbe");
  if (file == nullptr) return CannotRead(path, errno);
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file));
  const int error = std::ferror(file) != 0 ? errno : 0;
  std::fclose(file);
  if (error != 0) return CannotRead(path, error);
  return ParseClusterFile(bytes, path);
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
  if (spec.task) {
    absl::StrAppend(&text, "task: {type: ", spec.task->job,
                    ", index: ", spec.task->index, "}\n");
  }
  absl::StrAppend(
      &text, "devices: ", spec.devices.ToString(),
      "\nheartbeat_timeout: ", absl::FormatDuration(spec.heartbeat_timeout),
      "\ntuning:\n  segment_bytes: ", spec.tuning.segment_bytes,
      "\n  inline_bytes: ", spec.tuning.inline_bytes, "\n");
  return text;
}

}  // namespace muster::cluster
