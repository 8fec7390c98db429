#include "collectives/nccl/nccl_engine.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "collectives/base/limits.h"

namespace muster::collectives {

NcclEngine::NcclEngine(const GroupView& view, Outbox& outbox, Gpus& gpus)
    : view_(view), outbox_(outbox), gpus_(gpus) {}

NcclEngine::~NcclEngine() {
  if (communicator_ != nullptr) gpus_.Retire(std::move(communicator_));
}

bool NcclEngine::Connect() {
  if (std::exchange(asked_, true)) return connected_;
  if (view_.self != 0) {
    outbox_.SendInGroup(view_, 0, NcclId{});
  } else if (const auto id = (*gpus_.nccl())->CreateId(); id.ok()) {
    for (int worker = 1; worker < view_.num_workers(); ++worker)
      outbox_.SendInGroup(view_, worker, NcclId{*id});
    Start(*id);
  } else {
    failure_.Update(id.status());
  }
  return false;
}

void NcclEngine::Start(const std::string& id) {
  asked_ = true;
  communicator_ = std::make_unique<Communicator>(gpus_, view_);
  failure_.Update(communicator_->Connect(id));
}

void NcclEngine::Add(Call& call, Plan plan,
                     const std::optional<MatchedSend>& send) {
  Connect();
  CallId id = {call.instance};
  std::vector<int> workers;
  if (send) {
    id = {{.number = send->id}, send->from};
    workers = {view_.members[send->from].worker,
               view_.members[send->to].worker};
    if (workers[0] == workers[1]) workers.pop_back();
  } else {
    workers.resize(view_.num_workers());
    std::iota(workers.begin(), workers.end(), 0);
  }
  auto& jobs = tallies_[id].jobs;
  jobs.push_back(std::make_unique<Job>(
      Job{&call, std::move(plan), id, std::move(workers)}));
  unready_.push_back(jobs.back().get());
  ++calls_;
}

void NcclEngine::Receive(int worker, Frame::Body frame) {
  if (const auto* id = std::get_if<NcclId>(&frame)) {
    if (!OnId(worker, *id))
      error_.Update(view_.BlameBadFrame(worker, "an NCCL id out of turn"));
  } else if (!OnVote(worker, std::get<NcclVote>(frame))) {
    error_.Update(view_.BlameBadFrame(worker, "a vote on no NCCL call"));
  }
}

bool NcclEngine::OnId(int worker, const NcclId& nccl) {
  if (view_.self == 0) {
    Connect();
  } else if (worker == 0 && communicator_ == nullptr) {
    Start(nccl.id);
  } else {
    return false;
  }
  return true;
}

bool NcclEngine::OnVote(int worker, const NcclVote& vote) {
  // Two for each call that a local replica is in, from each worker.
  const int64_t most = int64_t{2} * kMaxCallsInFlight * view_.local().size() *
                       view_.num_workers();
  if (unused_votes_ > most || (vote.stamp != NcclVote::kFinished &&
                               !LaunchQueue::IsStamp(vote.stamp))) {
    return false;
  }
  Count(worker, vote);
  return true;
}

bool NcclEngine::Advance(absl::Time now) {
  const bool progressed = communicator_ != nullptr && failure_.ok() && Run(now);
  if (failure_.ok()) return progressed;
  // NCCL may see a peer's death before the links do, and cannot say whose.
  constexpr absl::Duration kGrace = absl::Milliseconds(250);
  if (!failed_at_) failed_at_ = now;
  if (error_.ok() && now - *failed_at_ >= kGrace) {
    error_ = view_.BlameLoss(
        view_.RanksOn(view_.self),
        absl::StrCat("cannot go on, as NCCL has stopped on ",
                     view_.local().task, ": ",
                     absl::StripSuffix(failure_.message(), ".")));
  }
  return progressed;
}

bool NcclEngine::Run(absl::Time now) {
  const absl::StatusOr<bool> connected = communicator_->IsConnected();
  failure_.Update(connected.status());
  connected_ = connected.value_or(false);
  if (!connected_) return false;

  const absl::StatusOr<std::vector<int64_t>> finished = communicator_->Poll();
  if (!finished.ok()) {
    failure_ = finished.status();
    return true;
  }
  for (const int64_t stamp : *finished)
    Vote(*launched_.extract(stamp).mapped(), NcclVote::kFinished);
  bool progressed = !finished->empty();
  gpus_.Sweep();  // While calls are queued, there is no other moment.
  progressed |=
      unready_.remove_if([this](Job* job) { return Propose(*job); }) > 0;
  while (failure_.ok() && LaunchNext(now)) progressed = true;
  return progressed;
}

Call* NcclEngine::TakeFinished() {
  if (finished_.empty()) return nullptr;
  Call* call = finished_.front();
  finished_.pop_front();
  --calls_;
  return call;
}

bool NcclEngine::Propose(Job& job) {
  VoteTally& tally = tallies_.at(job.id);
  if (tally.jobs[tally.proposed].get() != &job) return false;
  std::vector<Communicator::Part> parts;
  std::vector<int> gpus;
  for (int local = 0; local < view_.local().size(); ++local) {
    const std::shared_ptr<CallBuffers>& buffers =
        job.call->participants[local].buffers;
    if (buffers == nullptr) continue;
    const int rank = view_.RankOfLocal(local);
    parts.push_back({rank, buffers->OnGpu()});
    if (parts.back().tensors == nullptr) return false;
    gpus.push_back(*view_.members[rank].gpu);
  }
  job.turn =
      std::make_unique<LaunchQueue::Turn>(gpus_.queue(), std::move(gpus));
  job.parts = std::move(parts);
  ++tally.proposed;
  Vote(job, job.turn->stamp());
  return true;
}

// It may end the job.
void NcclEngine::Vote(const Job& job, int64_t stamp) {
  const NcclVote vote = {job.id, stamp};
  for (const int worker : job.workers) {
    if (worker != view_.self) outbox_.SendInGroup(view_, worker, vote);
  }
  Count(view_.self, vote);
}

void NcclEngine::Count(int worker, const NcclVote& vote) {
  VoteTally::Votes& votes = tallies_[vote.call].votes[worker];
  if (vote.stamp == NcclVote::kFinished) {
    ++votes.finishes;
  } else {
    votes.stamps.push_back(vote.stamp);
  }
  ++unused_votes_;
  CloseRounds(vote.call);
}

// This worker votes on each job too, so one vote completes at most one round.
void NcclEngine::CloseRounds(const CallId& id) {
  VoteTally& tally = tallies_.at(id);
  if (tally.jobs.empty()) return;
  const std::vector<int> workers = tally.jobs.front()->workers;
  const auto all = [&](auto has_voted) {
    return std::all_of(workers.begin(), workers.end(), [&](int worker) {
      return has_voted(tally.votes[worker]);
    });
  };
  if (all([](const VoteTally::Votes& votes) {
        return !votes.stamps.empty();
      })) {
    int64_t highest = 0;
    for (const int worker : workers) {
      highest = std::max(highest, tally.votes[worker].stamps.front());
      tally.votes[worker].stamps.pop_front();
    }
    unused_votes_ -= std::ssize(workers);
    Job& job = *tally.jobs[tally.settled++];
    job.turn->Settle(highest);
    if (launched_.contains(highest) ||
        !settled_.emplace(highest, &job).second) {
      failure_.Update(absl::InternalError("a peer gave two calls one turn"));
    }
  }
  if (all([](const VoteTally::Votes& votes) { return votes.finishes > 0; })) {
    bool early_votes = false;
    for (const int worker : workers) {
      --tally.votes[worker].finishes;
      early_votes |= !tally.votes[worker].stamps.empty();
    }
    unused_votes_ -= std::ssize(workers);
    finished_.push_back(tally.jobs.front()->call);
    tally.jobs.pop_front();
    --tally.proposed;
    --tally.settled;
    if (tally.jobs.empty() && !early_votes) tallies_.erase(id);
  }
}

bool NcclEngine::LaunchNext(absl::Time now) {
  for (int local = 0; local < view_.local().size() && !settled_.empty();
       ++local) {
    const int gpu = *view_.members[view_.RankOfLocal(local)].gpu;
    const auto first = settled_.find(gpus_.queue().First(gpu).value_or(0));
    if (first == settled_.end() || !first->second->turn->IsNext()) continue;
    Job& job = *first->second;
    // An abort frees memory. Between the kernels of one launch, that would wait
    // for the first and hold up the rest.
    if (job.parts.size() > 1 && gpus_.aborting()) continue;
    launched_.insert(settled_.extract(first));
    // A daemon that froze after its vote may have lost its replicas since.
    for (const Communicator::Part& part : job.parts) {
      if (job.call->participants[view_.LocalOf(part.rank)].buffers->OnGpu() !=
          nullptr)
        continue;
      failure_ = absl::CancelledError("a replica has given the daemon up");
      return false;
    }
    failure_ = communicator_->Launch(std::move(job.turn), job.plan,
                                     job.call->AnyDescriptor(view_).op,
                                     std::move(job.parts), now);
    return true;
  }
  return false;
}

}  // namespace muster::collectives
