#include "cluster/resolver/absences.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cluster/spec/device.h"
#include "collectives/base/text.h"

namespace muster::cluster {
namespace {

// Most of a large cluster's are left off, so they are made only if needed.
class Lines {
 public:
  template <typename Make>
  void Add(Make make) {
    if (++count_ <= kMost) absl::StrAppend(&text_, "\n  ", make());
  }
  std::string Finish() && {
    if (count_ > kMost)
      absl::StrAppend(&text_, "\n  and ", count_ - kMost, " more");
    return std::move(text_);
  }

 private:
  static constexpr int kMost = 8;

  std::string text_;
  int count_ = 0;
};

// The ranks that those who are missing have had, or would get.
std::vector<int> MissingRanks(const Terms& terms, const View* view,
                              const Candidates& live) {
  std::vector<bool> present(view != nullptr ? view->members.size()
                                            : terms.size);
  for (const Candidate& each : live) {
    if (!each.waiting) continue;
    if (view == nullptr && !each.terms.rank) return {};
    // One that has restarted stands for the member that was on its device.
    const int rank = view == nullptr  ? *each.terms.rank
                     : each.rank >= 0 ? each.rank
                                      : view->RankAt(each.member().worker,
                                                     each.member().device);
    if (rank >= 0 && rank < std::ssize(present)) present[rank] = true;
  }
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(present); ++rank) {
    if (!present[rank]) ranks.push_back(rank);
  }
  return ranks;
}

std::string DescribeCount(const Terms& terms, const Candidates& live,
                          const JoinStatus& status) {
  const auto waiting = std::ranges::count_if(live, &Candidate::waiting);
  return absl::StrCat(
      DescribeJob(status.job), " has ", waiting,
      terms.size > 0 ? absl::StrCat(" of ", terms.size) : "",
      waiting == 1 && terms.size == 0 ? " replica" : " replicas",
      status.missing_ranks.empty()
          ? ""
          : ", and lacks " + collectives::FormatRanks(status.missing_ranks));
}

}  // namespace

void DescribeAbsences(const Census& census, const Terms& terms,
                      const View* view, const Candidates& live,
                      JoinStatus& status) {
  const ClusterSpec& spec = census.spec;
  const bool takes_all = terms.size == 0 && terms.min_size == 0;
  status.missing_ranks = MissingRanks(terms, view, live);
  Lines lines;
  if (!takes_all) {
    lines.Add([&] { return DescribeCount(terms, live, status); });
  } else if (!status.job.empty()) {
    lines.Add([&] {
      return DescribeJob(status.job) +
             " takes every device, as no replica has given a size or a "
             "min_size";
    });
  }
  auto next = live.begin();
  int place = 0;
  for (int worker = 0; worker < std::ssize(census.workers); ++worker) {
    const Census::Worker& entry = census.workers[worker];
    const WorkerSpec& listed = spec.workers[worker];
    if (!entry.connected) {
      lines.Add([&] {
        return absl::StrCat(listed.task.ToString(), " (",
                            listed.address.ToString(),
                            ") is not in touch with the resolver");
      });
    }
    const Devices& devices =
        entry.has_reported() ? entry.devices : spec.devices;
    for (int device = 0; device < devices.size(); ++device, ++place) {
      const bool is_held = next != live.end() &&
                           next->member().worker == worker &&
                           next->member().device == device;
      const Candidate* held = is_held ? &*next++ : nullptr;
      if (held != nullptr && held->waiting) continue;
      if (takes_all && view == nullptr) status.missing_ranks.push_back(place);
      if (held != nullptr) {
        lines.Add([&] {
          return Describe(held->member(), spec) + " has not called reform";
        });
      } else if (takes_all && entry.connected) {
        lines.Add([&] {
          return ShortDeviceName(listed.task, device, devices.GpuAt(device)) +
                 " has no replica";
        });
      }
    }
  }
  status.missing =
      std::move(lines).Finish() + census.DescribeOthers(status.job);
}

}  // namespace muster::cluster
