#include "client/cli/status/trace_events.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "client/cli/status/cluster_state.h"
#include "client/cli/status/stack_report.h"
#include "client/cli/status/trace_timeline.h"
#include "collectives/base/text.h"

namespace muster::cli {
namespace {

using collectives::Printable;

// More than a sound daemon sends.
constexpr size_t kMostNameBytes = 2048;

class EventWriter {
 public:
  // `origin` is the time that becomes 0.
  explicit EventWriter(int64_t origin) : origin_(origin) {}

  void AddCluster(const ClusterState& cluster,
                  const std::vector<TracedCall>& timeline) {
    const int first_process = next_id_;
    for (const Answer& daemon : cluster.daemons) {
      const int process = next_id_++;
      if (daemon.task == kResolverTask) continue;
      Write({{"ph", "M"},
             {"name", "process_name"},
             {"pid", process},
             {"args", {{"name", ProcessName(cluster, daemon)}}}});
    }
    for (const TracedCall& call : timeline) {
      AddCall(first_process + call.daemon, call);
    }
  }

  std::string Finish() && { return std::move(text_ += "\n]}\n"); }

 private:
  using Event = nlohmann::ordered_json;

  struct Track {
    int thread = 0;
    int64_t free_from = 0;
  };

  static std::string ProcessName(const ClusterState& cluster,
                                 const Answer& daemon) {
    return Printable(absl::StrCat(daemon.task.empty() ? "daemon" : daemon.task,
                                  cluster.name.empty() ? "" : " of ",
                                  cluster.name, " at ", daemon.address,
                                  daemon.status.ok() ? "" : ", not answering"),
                     kMostNameBytes);
  }

  // Slices on one thread must nest, so calls that overlap take further ones.
  int ThreadFor(int process, const TracedCall& call) {
    const std::string group =
        Printable(call.group, kMostNameBytes) + OfJob(call.job);
    std::vector<Track>& tracks = tracks_[{process, group, call.rank}];
    auto track = std::ranges::find_if(tracks, [&](const Track& other) {
      return other.free_from <= call.start;
    });
    if (track == tracks.end()) {
      std::string name = absl::StrCat(group, ", rank ", call.rank);
      if (!tracks.empty()) absl::StrAppend(&name, " (", tracks.size() + 1, ")");
      track = tracks.insert(track, {.thread = next_id_++});
      Write({{"ph", "M"},
             {"name", "thread_name"},
             {"pid", process},
             {"tid", track->thread},
             {"args", {{"name", name}}}});
    }
    track->free_from = EndOf(call);
    return track->thread;
  }

  // One without a length would nest in the next.
  static int64_t EndOf(const TracedCall& call) {
    return std::max(call.end, call.start + 1);
  }

  static void AddInputs(const v1::Inputs& inputs, Event& details) {
    details["tensors"] = inputs.count();
    for (const v1::TensorSpec& spec : inputs.first()) {
      details["dtypes"].push_back(
          std::string(NameOf(static_cast<DType>(spec.dtype()))));
      details["shapes"].push_back(
          std::vector<int64_t>(spec.shape().begin(), spec.shape().end()));
    }
  }

  void AddCall(int process, const TracedCall& call) {
    Event details = {{"group", Printable(call.group, kMostNameBytes)},
                     {"epoch", call.epoch},
                     {"rank", call.rank},
                     {"status", "PENDING"}};
    if (const v1::RecentCall* record = call.ended) {
      details["status"] = absl::StatusCodeToString(
          static_cast<absl::StatusCode>(record->code()));
      details["engine"] = EngineName(record->engine());
      details["input_bytes"] = record->bytes();
    }
    if (!call.job.empty()) details["job"] = Printable(call.job, kMostNameBytes);
    if (!call.site.empty())
      details["site"] = Printable(call.site, kMostNameBytes);
    if (call.inputs != nullptr) AddInputs(*call.inputs, details);
    Event slice = {{"ph", "X"},
                   {"cat", "call"},
                   {"name", Printable(call.title, kMostNameBytes)},
                   {"pid", process},
                   {"tid", ThreadFor(process, call)},
                   {"ts", call.start - origin_},
                   {"dur", EndOf(call) - call.start},
                   {"args", std::move(details)}};
    Write(slice);
    if (!call.agreed || *call.agreed == call.start) return;
    slice.erase("args");
    slice["cat"] = "roll_call";
    slice["name"] =
        call.awaited.empty()
            ? "roll call"
            : "waiting for " + collectives::FormatRanks(call.awaited);
    slice["dur"] = *call.agreed - call.start;
    Write(slice);
  }

  void Write(const Event& event) {
    absl::StrAppend(&text_, std::exchange(separator_, ",\n"), event.dump());
  }

  const int64_t origin_;
  // Processes and threads share one range of numbers, as they do in Linux.
  int next_id_ = 1;
  std::map<std::tuple<int, std::string, int>, std::vector<Track>> tracks_;
  std::string text_ = R"({"traceEvents":[)";
  const char* separator_ = "\n";
};

}  // namespace

std::string FormatTraceEvents(absl::Span<const ClusterState> clusters) {
  std::vector<std::vector<TracedCall>> timelines;
  int64_t origin = 0;
  for (const ClusterState& cluster : clusters) {
    const auto& timeline = timelines.emplace_back(MakeTimeline(cluster));
    if (!timeline.empty()) origin = std::min(origin, timeline.front().start);
  }
  EventWriter writer(origin);
  for (size_t i = 0; i < clusters.size(); ++i) {
    writer.AddCluster(clusters[i], timelines[i]);
  }
  return std::move(writer).Finish();
}

}  // namespace muster::cli
