#include "cluster/resolver/census.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "collectives/base/text.h"

namespace muster::cluster {

int Census::CountDevices() const {
  int count = 0;
  for (const Worker& worker : workers) count += worker.device_count;
  return count;
}

bool Census::KnowsAllDevices() const {
  return std::ranges::count(workers, 0, &Worker::device_count) == 0;
}

bool Census::AllHaveReported() const {
  return std::ranges::all_of(workers, &Worker::has_reported);
}

bool Census::IsLost(int worker) const {
  return !workers[worker].connected &&
         clock.awake() - workers[worker].heard > spec.heartbeat_timeout;
}

std::string Census::DescribeOthers(absl::string_view job) const {
  std::vector<const Report::Replica*> others;
  for (const Worker& worker : workers) {
    for (const Report::Replica& replica : worker.replicas) {
      if (replica.job != job) others.push_back(&replica);
    }
  }
  return DescribeHolders(others, spec);
}

std::string DescribeJob(absl::string_view job) {
  return job.empty() ? "the job without a name"
                     : absl::StrCat("job \"", job, "\"");
}

std::string DescribeHolders(const std::vector<const Report::Replica*>& replicas,
                            const ClusterSpec& spec) {
  constexpr size_t kMostJobs = 8;
  constexpr size_t kMostReplicas = 4;
  std::map<absl::string_view, std::vector<std::string>> by_job;
  for (const Report::Replica* replica : replicas)
    by_job[replica->job].push_back(Describe(replica->member, spec));
  std::vector<std::string> lines;
  lines.reserve(by_job.size());
  for (const auto& [job, held] : by_job) {
    lines.push_back(
        absl::StrCat(DescribeJob(job), " holds ",
                     collectives::JoinFirstFew(held, kMostReplicas, "; ")));
  }
  return lines.empty()
             ? ""
             : "\n  " + collectives::JoinFirstFew(lines, kMostJobs, "\n  ");
}

}  // namespace muster::cluster
