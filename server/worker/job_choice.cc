#include "server/worker/job_choice.h"

#include <set>

namespace muster::server {
namespace {

bool IsOneOfSeveralLaunches(const Replica& replica, const DeviceTable& devices,
                            const Identity& self) {
  const AttachRequest::Launch& launch = replica.request.launch;
  if (!launch.on_one_host || self.spec.workers.size() == 1) return false;
  std::set<int> ranks;
  int held = 0;
  for (const std::optional<Replica>& other : devices) {
    if (!other || other->request.launch.id != launch.id) continue;
    if (other->has_joined())
      return other->state.job == other->request.job &&
             !other->state.terms.are_launchers;
    ranks.insert(other->request.launch.rank);
    ++held;
  }
  return held == devices.size() && std::ssize(ranks) == launch.size;
}

}  // namespace

JobChoice ChooseJob(const Replica& replica, const DeviceTable& devices,
                    const Identity& self) {
  const AttachRequest& request = replica.request;
  const AttachRequest::Launch& launch = request.launch;
  JobChoice choice = {request.job, request.terms};
  const bool has_terms = request.terms != cluster::Terms();
  if (launch.id.empty() ||
      (!has_terms && (self.serves_one_launch ||
                      IsOneOfSeveralLaunches(replica, devices, self))))
    return choice;
  if (choice.job.empty()) choice.job = launch.id;
  if (!has_terms && launch.one_replica_each)
    choice.terms = {
        .size = launch.size, .rank = launch.rank, .are_launchers = true};
  return choice;
}

}  // namespace muster::server
