#include "server/worker/node.h"

#include <algorithm>
#include <variant>

#include "absl/strings/str_cat.h"
#include "server/worker/job_choice.h"

namespace muster::server {

using collectives::Frame;

Node::Node(Identity self, Network& network)
    : self_(std::move(self)),
      clock_(std::max(cluster::HeartbeatInterval(self_.spec), 2 * kTick)),
      peers_(self_, clock_),
      network_(self_, peers_, network),
      devices_(self_),
      contest_(self_, devices_),
      resolver_(self_, clock_, devices_, network_),
      stacks_(devices_),
      context_{self_,    clock_,
               network_, peers_,
               devices_, resolver_,
               stacks_,  pool_,
               freeze_,  [this] { RenewUnprovenLinks(&Job::Needs); }},
      job_of_device_(devices_.size()) {
  FindOrAdd("");
}

void Node::AddObserver(Observer& observer) {
  observers_.push_back(&observer);
  for (auto& [id, job] : jobs_) observer.OnJobBegins(job);
}

void Node::RemoveObserver(Observer& observer) {
  std::erase(observers_, &observer);
  for (auto& [id, job] : jobs_) observer.OnJobEnds(job);
}

Node::Admission Node::Attach(const AttachRequest& request, Listener& listener,
                             absl::Time now) {
  if (leaving_) return {absl::UnavailableError("The daemon is shutting down.")};
  absl::StatusOr<std::vector<int>> wanted = devices_.Acceptable(request);
  absl::Status refusal = Validate(request);
  refusal.Update(wanted.status());
  refusal.Update(contest_.TakeVerdict(request, now));
  if (!refusal.ok()) return {refusal};
  const auto device = std::ranges::find_if(
      *wanted, [this](int each) { return !devices_[each]; });
  if (device == wanted->end()) {
    if (contest_.Claim(request, *wanted, now)) resolver_.Report();
    return {devices_.ExplainHeld(*wanted), /*transient=*/true};
  }

  RenewUnprovenLinks(&Job::Needs);
  stacks_.Forget(*device);
  const JobChoice choice =
      ChooseJob(devices_.Take(*device, request, listener), devices_, self_);
  Enter(*device, choice.job, choice.terms, now);
  for (int other = 0; other < devices_.size() && !request.launch.id.empty();
       ++other) {
    const std::optional<Replica>& replica = devices_[other];
    if (!replica || replica->has_joined() || !replica->state.waiting ||
        replica->request.launch.id != request.launch.id)
      continue;
    const JobChoice its = ChooseJob(*replica, devices_, self_);
    if (its == JobChoice{replica->state.job, replica->state.terms}) continue;
    Exit(other);
    Enter(other, its.job, its.terms, replica->asked);
  }
  resolver_.Report();
  return {*device};
}

void Node::OnStack(int device, collectives::Stack stack, absl::Time now) {
  stacks_.OnAnswer(device, std::move(stack), now);
  JobOf(device).OnStack(now);
}

void Node::Detach(int device, absl::string_view how, absl::Time now) {
  JobOf(device).Leave(device, how, now);
  contest_.OnLeaving(device);
  Exit(device);
  devices_.Free(device);
  resolver_.Report();
}

Job& Node::FindOrAdd(const std::string& name) {
  const auto [entry, is_new] =
      jobs_.try_emplace(cluster::JobIdOf(name), name, context_);
  for (Observer* observer : observers_) {
    if (is_new) observer->OnJobBegins(entry->second);
  }
  return entry->second;
}

void Node::Enter(int device, const std::string& name,
                 const cluster::Terms& terms, absl::Time now) {
  devices_[device]->state.job = name;
  devices_[device]->state.terms = terms;
  job_of_device_[device] = &FindOrAdd(name);
  JobOf(device).membership().Add(device, now);
}

void Node::Exit(int device) {
  Job& job = *std::exchange(job_of_device_[device], nullptr);
  job.membership().Remove(device);
  EndIfEmpty(job);
}

void Node::EndIfEmpty(Job& job) {
  if (job.name().empty() || !job.membership().devices().empty()) return;
  for (Observer* observer : observers_) observer->OnJobEnds(job);
  for (const collectives::FlightRecorder::Entry& entry :
       job.recorder().entries()) {
    if (ended_calls_.size() == collectives::FlightRecorder::kCapacity)
      ended_calls_.pop_front();
    ended_calls_.emplace_back(job.name(), entry);
  }
  job.DropFramesOfLostWorkers();
  jobs_.erase(cluster::JobIdOf(job.name()));
}

void Node::OnLinksUp(int worker, uint64_t incarnation) {
  peers_.OnLinksUp(worker, incarnation);
  freeze_.unproven.erase(worker);
  SendHeartbeats(worker);
}

void Node::OnLinksDown(int worker, absl::Time now) {
  for (auto& [id, job] : jobs_) job.LoseIfStalled(worker, now);
  ForgetLinks(worker);
  for (auto& [id, job] : jobs_) job.OnLinksDown(worker, now);
}

void Node::ForgetLinks(int worker) {
  peers_.OnLinksDown(worker);
  network_.OnLinksDown(worker);
  freeze_.unproven.erase(worker);
  unacknowledged_.erase(worker);
  for (auto& [id, job] : jobs_) job.attendance().Excuse(worker);
}

void Node::OnFrame(int worker, uint64_t incarnation, Frame frame,
                   absl::Time now) {
  peers_.OnFrame(worker, frame.on_control_link());
  if (std::holds_alternative<collectives::Heartbeat>(frame.body)) ++heartbeats_;
  if (network_.Admit(worker, frame))
    return Dispatch(worker, incarnation, std::move(frame), now);
  for (Frame& due : network_.TakeDue(worker))
    Dispatch(worker, incarnation, std::move(due), now);
}

void Node::Dispatch(int worker, uint64_t incarnation, Frame frame,
                    absl::Time now) {
  const bool goodbye = std::holds_alternative<collectives::Goodbye>(frame.body);
  if (const auto* beat = std::get_if<collectives::Heartbeat>(&frame.body);
      beat != nullptr && beat->other_link_stalled) {
    peers_.OnStall(worker, /*control=*/beat->on_data_link);
    OnLinksDown(worker, now);
    return network_.ResetLinks(worker);
  }
  // A job that is not here has no replica that its frames could be for.
  const auto job = jobs_.find(frame.job);
  if (job != jobs_.end() &&
      !job->second.OnFrame(worker, incarnation, std::move(frame), now)) {
    network_.ResetLinks(worker);
    OnLinksDown(worker, now);
  }
  if (goodbye) OnGoodbye(worker, now);
}

void Node::OnGoodbye(int worker, absl::Time now) {
  for (auto& [id, job] : jobs_) job.JudgeClosedLinks(now);
  network_.ResetLinks(worker);
  ForgetLinks(worker);
  for (auto& [id, job] : jobs_) job.Lose(worker, "has shut down", now);
}

void Node::OnResolverUp() {
  ResolverClient::Views views;
  for (const auto& [id, job] : jobs_) {
    if (job.membership().view()) views.push_back(job.membership().view());
  }
  resolver_.OnUp(std::move(views));
}

void Node::OnAnnouncement(const cluster::Announcement& news, absl::Time now) {
  std::visit([&](const auto& each) { On(each, now); }, news);
}

// The job's replicas here may all have gone, of which its peers must then hear.
void Node::On(const std::shared_ptr<const cluster::View>& view,
              absl::Time now) {
  if (leaving_) return;
  Job& job = FindOrAdd(view->job);
  if (view->Supersedes(job.membership().view().get())) {
    last_view_ = view;
    peers_.OnEpoch();
    job.OnView(view, now);
    for (const cluster::Member& member : view->members) {
      if (!view->job.empty() && member.worker != self_.index)
        partners_.insert(member.worker);
    }
  }
  EndIfEmpty(job);
}

void Node::On(const cluster::ClusterStatus& status, absl::Time now) {
  resolver_.OnStatus(status);
  for (const cluster::JoinStatus& each : status.jobs) {
    const auto job = jobs_.find(cluster::JobIdOf(each.job));
    if (job != jobs_.end()) job->second.OnJoinStatus(each, now);
  }
  if (unnamed().membership().devices().empty()) unnamed().OnJoinStatus({}, now);
}

void Node::On(const cluster::Rejection& rejection, absl::Time /*now*/) {
  const int device = rejection.member.device;
  if (device < 0 || device >= devices_.size() || !devices_[device] ||
      !devices_[device]->state.waiting ||
      devices_[device]->state.member != rejection.member) {
    return;
  }
  JobOf(device).membership().Reject(device, rejection.error);
  resolver_.Report();
}

bool Node::Advance(absl::Time now) {
  bool progressed = false;
  for (auto& [id, job] : jobs_) progressed |= job.Advance(now);
  return progressed;
}

bool Node::in_call() const {
  return std::ranges::any_of(
      jobs_, [](const auto& entry) { return entry.second.in_call(); });
}

void Node::Tick(absl::Time now) {
  const absl::Duration interval = cluster::HeartbeatInterval(self_.spec);
  if (const absl::Duration gap = clock_.Advance(now);
      gap >= self_.spec.heartbeat_timeout - interval) {
    WakeUp(gap, now);
  }
  FindLosses(now);
  network_.Tick();
  SettleContest(now);
  resolver_.Tick();
  for (auto& [id, job] : jobs_) job.Tick(now);
  // Daemons on one host send theirs together, so that each wakes once for many.
  if (last_heartbeat_ >= cluster::StartOfPeriod(now, interval)) return;
  last_heartbeat_ = now;
  for (int worker = 0; worker < std::ssize(self_.spec.workers); ++worker) {
    if (peers_.connected(worker)) SendHeartbeats(worker);
  }
}

void Node::WakeUp(absl::Duration gap, absl::Time now) {
  const absl::Duration silence = now - last_heartbeat_;
  freeze_ = {.ended = now,
             .length = gap,
             .was_too_long = silence >= self_.spec.heartbeat_timeout - kTick};
  // An epoch may have begun meanwhile, with any of them.
  for (int worker = 0; worker < std::ssize(self_.spec.workers); ++worker) {
    if (worker != self_.index) freeze_.unanswered.insert(worker);
  }
  if (freeze_.was_too_long) freeze_.unproven = freeze_.unanswered;
  RenewUnprovenLinks(&Job::Includes);
  for (auto& [id, job] : jobs_) job.AskUnanswered();
}

// A worker that has given this one up has closed their links. If packets were
// lost meanwhile, TCP may take seconds to say so, and an epoch that began on
// those links would fail at once.
void Node::RenewUnprovenLinks(bool (Job::*keeps)(int worker) const) {
  for (const int worker : std::set<int>(freeze_.unproven)) {
    if (std::ranges::any_of(jobs_, [&](const auto& entry) {
          return (entry.second.*keeps)(worker);
        }))
      continue;
    network_.ResetLinks(worker);
    ForgetLinks(worker);
  }
}

void Node::FindLosses(absl::Time now) {
  for (const int worker : peers_.TakeStalls()) {
    // If this worker closed the links, the other would take that for its death.
    unnamed().Send(worker,
                   collectives::Heartbeat{
                       .on_data_link = peers_.last_stall(worker)->control,
                       .other_link_stalled = true});
    for (auto& [id, job] : jobs_) job.LoseIfStalled(worker, now);
  }
  std::set<int> lost;
  const auto lose = [&](Job& job, const FailureDetector::Loss& loss) {
    job.LoseIfStalled(loss.worker, now);
    job.Lose(loss.worker, loss.why, now);
    lost.insert(loss.worker);
  };
  for (const FailureDetector::Loss& loss : peers_.TakeLosses()) {
    for (auto& [id, job] : jobs_) lose(job, loss);
  }
  for (auto& [id, job] : jobs_) {
    for (const FailureDetector::Loss& loss : job.attendance().TakeLosses())
      lose(job, loss);
  }
  for (const int worker : lost) {
    unacknowledged_.erase(worker);
    // Closing sound links would read as a death, perhaps in the next epoch. And
    // another job's frames may wait for links that are being made.
    const auto awaits = [worker](auto& entry) {
      return entry.second.attendance().awaited(worker);
    };
    if (!peers_.connected(worker) && std::ranges::none_of(jobs_, awaits))
      network_.ResetLinks(worker);
  }
}

void Node::SettleContest(absl::Time now) {
  const absl::Status verdict = contest_.Decide(now);
  if (verdict.ok()) return;
  for (const int device : unnamed().membership().devices()) {
    if (devices_[device]->contested)
      unnamed().membership().Reject(device, verdict);
  }
}

// Any worker may be in the job without a name, so its heartbeats serve the
// links.
void Node::SendHeartbeats(int worker) {
  unnamed().Send(worker, collectives::Heartbeat{.on_data_link = true});
  for (auto& [id, job] : jobs_) {
    if (job.name().empty() || job.Includes(worker)) job.SendHeartbeat(worker);
  }
}

void Node::SayGoodbye() {
  leaving_ = true;
  Job& job = unnamed();
  for (int worker = 0; worker < std::ssize(self_.spec.workers); ++worker) {
    // A link that is still being made may yet have frames to deliver.
    const bool is_owed =
        peers_.connected(worker)
            ? job.Includes(worker) || partners_.contains(worker)
            : job.Includes(worker) && job.attendance().awaited(worker) &&
                  !job.groups()->world().broken();
    if (!is_owed) continue;
    job.Send(worker, collectives::Goodbye{});
    unacknowledged_.insert(worker);
  }
  job.Stop();
}

}  // namespace muster::server
