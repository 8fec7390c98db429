#include "collectives/gpu/communicator.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "collectives/gpu/nccl_program.h"

namespace muster::collectives {

Communicator::Communicator(Gpus& gpus, const Roster& roster)
    : gpus_(gpus), nccl_(**gpus.nccl()), size_(roster.size()) {
  for (const int rank : roster.RanksOn(roster.self)) {
    endpoints_.push_back(
        {rank, gpus.at(*roster.members[rank].gpu).nccl_stream});
  }
}

absl::Status Communicator::Connect(const std::string& id) {
  return nccl_.Connect(gpus_.cuda(), id, size_, absl::MakeSpan(endpoints_));
}

absl::StatusOr<bool> Communicator::IsConnected() {
  if (connected_) return true;
  bool all = true;
  for (const Nccl::Endpoint& endpoint : endpoints_) {
    absl::StatusOr<bool> ready = nccl_.IsReady(endpoint);
    if (!ready.ok()) return ready;
    all &= *ready;
  }
  return connected_ = all;
}

absl::Status Communicator::Launch(std::unique_ptr<LaunchQueue::Turn> turn,
                                  const Plan& plan, ReduceOp op,
                                  std::vector<Part> parts, absl::Time now) {
  Flight& flight = flights_.emplace_back(Flight{std::move(turn)});
  gpus_.NoteLaunch();
  std::vector<Nccl::Work> work;
  for (Part& part : parts) {
    const Nccl::Endpoint& endpoint =
        endpoints_[part.rank - endpoints_.front().rank];

    flight.legs.push_back({&endpoint, std::move(part.tensors)});
    absl::StatusOr<std::vector<NcclOp>> ops =
        Prepare(plan, op, flight.legs.back(), now);
    if (!ops.ok()) return ops.status();
    work.push_back({&endpoint, *std::move(ops)});
  }
  return nccl_.Launch(gpus_.cuda(), work);
}

// The first program only tells how much scratch memory the second needs.
absl::StatusOr<std::vector<NcclOp>> Communicator::Prepare(const Plan& plan,
                                                          ReduceOp op,
                                                          Flight::Leg& leg,
                                                          absl::Time now) {
  const auto& [rank, gpu, comm] = *leg.endpoint;
  NcclProgram program = MakeNcclProgram(plan, op, rank, size_, *leg.tensors, 0);
  if (program.scratch_bytes > 0) {
    absl::StatusOr<GpuMemory::Block> scratch =
        gpus_.at(gpu.index).memory.Scratch(program.scratch_bytes, now);
    if (!scratch.ok()) return scratch.status();
    leg.scratch = *std::move(scratch);
    program =
        MakeNcclProgram(plan, op, rank, size_, *leg.tensors, leg.scratch->base);
  }
  if (absl::Status status = EnqueueAll(gpus_.cuda(), program.before, gpu);
      !status.ok())
    return status;
  leg.after = std::move(program.after);
  return std::move(program.ops);
}

absl::StatusOr<std::vector<int64_t>> Communicator::Poll() {
  std::vector<int64_t> stamps;
  for (auto flight = flights_.begin(); flight != flights_.end();) {
    const absl::StatusOr<bool> landed = HasLanded(*flight);
    if (!landed.ok()) return landed.status();
    if (!*landed) {
      ++flight;
      continue;
    }
    stamps.push_back(flight->turn->stamp());
    gpus_.NoteLanding();
    flight = flights_.erase(flight);
  }
  return stamps;
}

// NCCL is asked last, so that kernels that an error has ended are not taken for
// finished.
absl::StatusOr<bool> Communicator::HasLanded(Flight& flight) {
  bool idle = flight.enqueued;
  bool ready = true;
  for (const Flight::Leg& leg : flight.legs) {
    absl::StatusOr<bool> answer =
        idle ? gpus_.cuda().IsIdle(leg.endpoint->gpu) : false;
    if (!answer.ok()) return answer;
    idle = *answer;
    answer = nccl_.IsReady(*leg.endpoint);
    if (!answer.ok()) return answer;
    ready &= *answer;
  }
  if (!ready || flight.enqueued) return ready && idle;
  flight.enqueued = true;
  for (const Flight::Leg& leg : flight.legs) {
    if (absl::Status status =
            EnqueueAll(gpus_.cuda(), leg.after, leg.endpoint->gpu);
        !status.ok())
      return status;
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
  const auto has_stopped = [this](const Flight::Leg& leg) {
    // A GPU that has failed runs nothing any more.
    return gpus_.cuda().IsIdle(leg.endpoint->gpu).value_or(true);
  };
  flights_.remove_if([&](const Flight& flight) {
    const bool over =
        (flight.enqueued || aborts_.empty()) &&
        std::all_of(flight.legs.begin(), flight.legs.end(), has_stopped);
    if (over) gpus_.NoteLanding();
    return over;
  });
  return aborts_.empty() && flights_.empty();
}

}  // namespace muster::collectives
