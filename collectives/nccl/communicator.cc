#include "collectives/nccl/communicator.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "collectives/base/status_macros.h"
#include "collectives/nccl/nccl_program.h"

namespace muster::collectives {

Communicator::Communicator(Gpus& gpus, const GroupView& view)
    : gpus_(gpus), nccl_(**gpus.nccl()), size_(view.size()) {
  for (const int rank : view.RanksOn(view.self)) {
    endpoints_.push_back({rank, gpus.at(*view.members[rank].gpu).nccl_stream});
  }
}

absl::Status Communicator::Connect(const std::string& id) {
  return nccl_.Connect(gpus_.cuda(), id, size_, absl::MakeSpan(endpoints_));
}

absl::StatusOr<bool> Communicator::IsConnected() {
  if (connected_) return true;
  bool all = true;
  for (const Nccl::Endpoint& endpoint : endpoints_) {
    MUSTER_ASSIGN_OR_RETURN(bool ready, nccl_.IsReady(endpoint));
    all &= ready;
  }
  return connected_ = all;
}

absl::Status Communicator::Launch(std::unique_ptr<LaunchQueue::Turn> turn,
                                  const Plan& plan, ReduceOp op,
                                  std::vector<Part> parts, absl::Time now) {
  PendingLaunch& launch =
      launches_.emplace_back(PendingLaunch{std::move(turn)});
  gpus_.NoteLaunch();
  std::vector<Nccl::Work> work;
  for (Part& part : parts) {
    const Nccl::Endpoint& endpoint =
        *std::ranges::find(endpoints_, part.rank, &Nccl::Endpoint::rank);
    launch.ranks.push_back({&endpoint, std::move(part.tensors)});
    MUSTER_ASSIGN_OR_RETURN(std::vector<NcclOp> ops,
                            Prepare(plan, op, launch.ranks.back(), now));
    work.push_back({&endpoint, std::move(ops)});
  }
  return nccl_.Launch(gpus_.cuda(), work);
}

// The first program only tells how much scratch memory the second needs.
absl::StatusOr<std::vector<NcclOp>> Communicator::Prepare(
    const Plan& plan, ReduceOp op, PendingLaunch::RankWork& work,
    absl::Time now) {
  const auto& [rank, gpu, comm] = *work.endpoint;
  NcclProgram program =
      MakeNcclProgram(plan, op, rank, size_, *work.tensors, 0);
  if (program.scratch_bytes > 0) {
    MUSTER_ASSIGN_OR_RETURN(work.scratch, gpus_.at(gpu.index).memory.Scratch(
                                              program.scratch_bytes, now));
    program = MakeNcclProgram(plan, op, rank, size_, *work.tensors,
                              work.scratch->base);
  }
  MUSTER_RETURN_IF_ERROR(EnqueueAll(gpus_.cuda(), program.before, gpu));
  work.after = std::move(program.after);
  return std::move(program.ops);
}

absl::StatusOr<std::vector<int64_t>> Communicator::Poll() {
  std::vector<int64_t> stamps;
  for (auto launch = launches_.begin(); launch != launches_.end();) {
    MUSTER_ASSIGN_OR_RETURN(const bool finished, HasFinished(*launch));
    if (!finished) {
      ++launch;
      continue;
    }
    stamps.push_back(launch->turn->stamp());
    gpus_.NoteLaunchEnd();
    launch = launches_.erase(launch);
  }
  return stamps;
}

// NCCL is asked last, so that kernels that an error has ended are not taken for
// finished.
absl::StatusOr<bool> Communicator::HasFinished(PendingLaunch& launch) {
  bool idle = launch.enqueued;
  bool ready = true;
  for (const PendingLaunch::RankWork& work : launch.ranks) {
    if (idle) {
      MUSTER_ASSIGN_OR_RETURN(idle, gpus_.cuda().IsIdle(work.endpoint->gpu));
    }
    MUSTER_ASSIGN_OR_RETURN(const bool answer, nccl_.IsReady(*work.endpoint));
    ready &= answer;
  }
  if (!ready || launch.enqueued) return ready && idle;
  launch.enqueued = true;
  for (const PendingLaunch::RankWork& work : launch.ranks) {
    MUSTER_RETURN_IF_ERROR(
        EnqueueAll(gpus_.cuda(), work.after, work.endpoint->gpu));
  }
  return false;
}

// A thread each, since one rank's abort may wait for another's kernel.
void Communicator::Abort() {
  for (const Nccl::Endpoint& endpoint : endpoints_) {
    if (endpoint.comm == nullptr) continue;
    aborts_.push_back(std::async(std::launch::async,
                                 [this, &endpoint] { nccl_.Abort(endpoint); }));
  }
}

// Kernels stop long before an abort has freed all else, and replicas need not
// wait for that.
bool Communicator::WindDown() {
  std::erase_if(aborts_, [](const std::future<void>& abort) {
    return abort.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  const auto has_stopped = [this](const PendingLaunch::RankWork& work) {
    // A GPU that has failed runs nothing any more.
    return gpus_.cuda().IsIdle(work.endpoint->gpu).value_or(true);
  };
  launches_.remove_if([&](const PendingLaunch& launch) {
    const bool over =
        (launch.enqueued || aborts_.empty()) &&
        std::all_of(launch.ranks.begin(), launch.ranks.end(), has_stopped);
    if (over) gpus_.NoteLaunchEnd();
    return over;
  });
  return aborts_.empty() && launches_.empty();
}

}  // namespace muster::collectives
