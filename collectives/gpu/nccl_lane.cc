#include "collectives/gpu/nccl_lane.h"

#include <algorithm>
#include <utility>

#include "collectives/limits.h"

namespace muster::collectives {

NcclLane::NcclLane(const Roster& roster, Outbox& outbox, Gpus& gpus)
    : roster_(roster), outbox_(outbox), gpus_(gpus) {}

NcclLane::~NcclLane() {
  if (communicator_ != nullptr) gpus_.Retire(std::move(communicator_));
}

void NcclLane::Connect() {
  if (std::exchange(asked_, true)) return;
  if (roster_.self != 0) return Send(0, NcclId{});
  const absl::StatusOr<std::string> id = (*gpus_.nccl())->CreateId();
  if (!id.ok()) return error_.Update(id.status());
  for (int worker = 1; worker < roster_.num_workers(); ++worker)
    Send(worker, NcclId{*id});
  Start(*id);
}

void NcclLane::Start(const std::string& id) {
  asked_ = true;
  communicator_ = std::make_unique<Communicator>(gpus_, roster_);
  error_.Update(communicator_->Connect(id));
}

void NcclLane::Add(Call& call, Plan plan, const Ticket& ticket,
                   std::vector<int> workers) {
  Connect();
  auto& jobs = ballots_[ticket].jobs;
  jobs.push_back(std::make_unique<Job>(
      Job{&call, std::move(plan), ticket, std::move(workers)}));
  unready_.push_back(jobs.back().get());
  ++calls_;
}

bool NcclLane::Receive(int worker, const NcclId& nccl) {
  if (roster_.self == 0) {
    Connect();
  } else if (worker == 0 && communicator_ == nullptr) {
    Start(nccl.id);
  } else {
    return false;
  }
  return true;
}

bool NcclLane::Receive(int worker, const NcclVote& vote) {
  // Two for each call that a local replica is in, from each worker.
  const int64_t most = int64_t{2} * kMaxCallsInFlight * roster_.local().ranks *
                       roster_.num_workers();
  if (unused_votes_ > most || (vote.stamp != NcclVote::kFinished &&
                               !LaunchQueue::IsStamp(vote.stamp))) {
    return false;
  }
  Count(worker, vote);
  return true;
}

bool NcclLane::Advance(absl::Time now) {
  if (communicator_ == nullptr || !error_.ok()) return false;
  const absl::StatusOr<bool> connected = communicator_->IsConnected();
  error_.Update(connected.status());
  connected_ = connected.value_or(false);
  if (!connected_) return false;

  const absl::StatusOr<std::vector<int64_t>> landed = communicator_->Poll();
  if (!landed.ok()) {
    error_ = landed.status();
    return true;
  }
  for (const int64_t stamp : *landed)
    Vote(*launched_.extract(stamp).mapped(), NcclVote::kFinished);
  bool progressed = !landed->empty();
  gpus_.Sweep();  // While calls are queued, there is no other moment.
  progressed |=
      unready_.remove_if([this](Job* job) { return Propose(*job); }) > 0;
  while (error_.ok() && LaunchNext(now)) progressed = true;
  return progressed;
}

Call* NcclLane::TakeFinished() {
  if (finished_.empty()) return nullptr;
  Call* call = finished_.front();
  finished_.pop_front();
  --calls_;
  return call;
}

bool NcclLane::Propose(Job& job) {
  Ballot& ballot = ballots_.at(job.ticket);
  if (ballot.jobs[ballot.proposed].get() != &job) return false;
  std::vector<Communicator::Part> parts;
  std::vector<int> gpus;
  for (int local = 0; local < roster_.local().ranks; ++local) {
    const std::shared_ptr<Port>& port = job.call->seats[local].port;
    if (port == nullptr) continue;
    const int rank = roster_.local().first_rank + local;
    parts.push_back({rank, port->OnGpu()});
    if (parts.back().tensors == nullptr) return false;
    gpus.push_back(*roster_.members[rank].gpu);
  }
  job.turn =
      std::make_unique<LaunchQueue::Turn>(gpus_.queue(), std::move(gpus));
  job.parts = std::move(parts);
  ++ballot.proposed;
  Vote(job, job.turn->stamp());
  return true;
}

// It may end the job.
void NcclLane::Vote(const Job& job, int64_t stamp) {
  const NcclVote vote = {job.ticket, stamp};
  for (const int worker : job.workers) {
    if (worker != roster_.self) Send(worker, vote);
  }
  Count(roster_.self, vote);
}

void NcclLane::Count(int worker, const NcclVote& vote) {
  Ballot::Votes& votes = ballots_[vote.ticket].votes[worker];
  if (vote.stamp == NcclVote::kFinished) {
    ++votes.finishes;
  } else {
    votes.stamps.push_back(vote.stamp);
  }
  ++unused_votes_;
  Tally(vote.ticket);
}

// This worker votes on each job too, so one vote completes at most one round.
void NcclLane::Tally(const Ticket& ticket) {
  Ballot& ballot = ballots_.at(ticket);
  if (ballot.jobs.empty()) return;
  const std::vector<int> workers = ballot.jobs.front()->workers;
  const auto all = [&](auto has_voted) {
    return std::all_of(workers.begin(), workers.end(), [&](int worker) {
      return has_voted(ballot.votes[worker]);
    });
  };
  if (all([](const Ballot::Votes& votes) { return !votes.stamps.empty(); })) {
    int64_t highest = 0;
    for (const int worker : workers) {
      highest = std::max(highest, ballot.votes[worker].stamps.front());
      ballot.votes[worker].stamps.pop_front();
    }
    unused_votes_ -= std::ssize(workers);
    Job& job = *ballot.jobs[ballot.settled++];
    job.turn->Settle(highest);
    if (launched_.contains(highest) ||
        !settled_.emplace(highest, &job).second) {
      error_.Update(absl::InternalError("a peer gave two calls one turn"));
    }
  }
  if (all([](const Ballot::Votes& votes) { return votes.finishes > 0; })) {
    bool early_votes = false;
    for (const int worker : workers) {
      --ballot.votes[worker].finishes;
      early_votes |= !ballot.votes[worker].stamps.empty();
    }
    unused_votes_ -= std::ssize(workers);
    finished_.push_back(ballot.jobs.front()->call);
    ballot.jobs.pop_front();
    --ballot.proposed;
    --ballot.settled;
    if (ballot.jobs.empty() && !early_votes) ballots_.erase(ticket);
  }
}

bool NcclLane::LaunchNext(absl::Time now) {
  for (int local = 0; local < roster_.local().ranks && !settled_.empty();
       ++local) {
    const int gpu = *roster_.members[roster_.local().first_rank + local].gpu;
    const auto first = settled_.find(gpus_.queue().First(gpu).value_or(0));
    if (first == settled_.end() || !first->second->turn->IsNext()) continue;
    Job& job = *first->second;
    // An abort frees memory. Between the kernels of one launch, that would wait
    // for the first and hold up the rest.
    if (job.parts.size() > 1 && gpus_.aborting()) continue;
    launched_.insert(settled_.extract(first));
    // A daemon that froze after its vote may have lost its replicas since.
    for (const Communicator::Part& part : job.parts) {
      if (job.call->seats[part.rank - roster_.local().first_rank]
              .port->OnGpu() != nullptr)
        continue;
      error_ = absl::CancelledError("a replica has given the daemon up");
      return false;
    }
    error_ = communicator_->Launch(std::move(job.turn), job.plan,
                                   job.call->AnyDescriptor(roster_).op,
                                   std::move(job.parts), now);
    return true;
  }
  return false;
}

void NcclLane::Send(int worker, Frame::Body body) {
  outbox_.Send(roster_.workers[worker].id,
               {roster_.key, roster_.epoch, std::move(body)});
}

}  // namespace muster::collectives
