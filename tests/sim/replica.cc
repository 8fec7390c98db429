#include "tests/sim/replica.h"

#include <algorithm>
#include <memory>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "collectives/agreement/first_cause.h"
#include "collectives/group/attempts.h"
#include "collectives/group/roll_call.h"
#include "collectives/group/watchers.h"
#include "muster/error.h"
#include "tests/sim/replica_buffers.h"

namespace muster::sim {
namespace {

using collectives::Collective;

// Failed steps and reforms, after which a replica gives up.
constexpr int kMostSetbacks = 4;
constexpr int kMostWelcomes = 2;
constexpr absl::Duration kMostReaction = absl::Milliseconds(10);
constexpr absl::Duration kLateness = absl::Seconds(1);
// For all to hear of a break. Without a fault, that is enough.
constexpr absl::Duration kPatience = absl::Milliseconds(500);

}  // namespace

// Of the world, in one epoch. The daemon calls it.
class Replica::Watcher final : public collectives::Watcher {
 public:
  explicit Watcher(Replica& replica)
      : replica_(replica), group_key_(replica.place_->view->group_key) {}

  // Whether the replica would still wait with its abort.
  bool waits() const { return told_ && !ended_; }

  void OnWatching() {
    if (!told_) trusting().insert(replica_.pid_);
  }
  void OnBroken(const absl::Status& /*error*/, bool left) override {
    told_ = true;
    ended_ |= left;
    if (left) return static_cast<void>(trusting().erase(replica_.pid_));
    replica_.timeline_.After(
        replica_.timeline_.random().UpTo(kMostReaction), &replica_.process_,
        [&replica = replica_, key = group_key_] {
          replica.audit_.delegates().trusting(key).erase(replica.pid_);
          replica.Request([&replica, key] {
            const auto member = replica.job().FindMember(replica.device_, 0);
            if (member && member->group.view().key == key)
              member->group.OnHeard(member->rank);
          });
        });
  }
  void OnAllHeard() override {
    ended_ = true;
    replica_.audit_.OnAllHeard(replica_.pid_, group_key_);
  }
  bool IsFrozen() const override { return replica_.process_.freezes > 0; }

 private:
  std::set<int>& trusting() {
    return replica_.audit_.delegates().trusting(group_key_);
  }

  Replica& replica_;
  const uint64_t group_key_;
  bool told_ = false;
  bool ended_ = false;
};

Replica::Replica(const Scenario& scenario, Timeline& timeline, Audit& audit,
                 Daemon& daemon, int device, Action on_left)
    : scenario_(scenario),
      timeline_(timeline),
      audit_(audit),
      daemon_(daemon),
      device_(device),
      pid_(audit.OnStart(daemon.host(), daemon.process())),
      on_left_(std::move(on_left)) {
  Request([this] {
    asked_ = timeline_.now();
    timeline_.Trace("r", pid_, " attaches at h", daemon_.host(), ".", device_);
    const int devices = scenario_.devices[daemon_.host()];
    const server::AttachRequest request = {
        .device = absl::StrCat("cpu:", device_),
        .pid = pid_,
        .timeout = kJoinTimeout,
        .job = scenario_.NameOf(device_ / devices),
        .terms = scenario_.TermsOf(device_ / devices, daemon_.host(),
                                   device_ % devices)};
    audit_.ExpectOk(
        daemon_.node().Attach(request, *this, asked_).device.status());
  });
}

void Replica::Request(Action action) {
  requests_.push_back(std::move(action));
  timeline_.Soon(&daemon_.process(), [this] {
    const Action next = std::move(requests_.front());
    requests_.pop_front();
    if (!detached_) next();
    daemon_.Wake();
  });
}

void Replica::Owe(Action answer) {
  if (owed_++ == 0) last_answer_ = timeline_.now();
  timeline_.Soon(&process_, [this, answer = std::move(answer)] {
    Request([this, answer] {
      answer();
      --owed_;
      last_answer_ = timeline_.now();
    });
  });
}

void Replica::OnJoined(const absl::StatusOr<server::JoinResult>& result) {
  audit_.OnJoined(pid_, asked_, result);
  if (!result.ok()) {
    timeline_.Trace("r", pid_, " cannot join: ", result.status().message());
    timeline_.Soon(&process_, [this] {
      if (quitting_) return Detach(collectives::kLeft);
      setbacks_ += place_ ? 2 : kMostSetbacks;
      Reform();
    });
    return;
  }
  timeline_.Trace("r", pid_, " is rank ", result->rank, " of ",
                  result->view->members.size(), " in epoch ",
                  result->view->epoch, " at step ", result->view->committed);
  timeline_.Soon(&process_, [this, place = *result] {
    place_ = place;
    if (quitting_) return Detach(collectives::kLeft);
    committed_ = place.view->committed;
    doomed_ = false;
    if (scenario_.delegates) Watch();
    BeginStep();
  });
}

bool Replica::AskForStack() {
  timeline_.Soon(&process_, [this] {
    Request([this] { daemon_.node().OnStack(device_, {}, timeline_.now()); });
  });
  return true;
}

void Replica::Watch() {
  Request([this, watcher = watcher_ = std::make_shared<Watcher>(*this)] {
    const auto member = job().FindMember(device_, 0);
    if (!member) return;
    member->group.Watch(member->rank, watcher);
    watcher->OnWatching();
  });
}

void Replica::ReformOnceAllHaveHeard(absl::Time patience_ends) {
  if (watcher_ == nullptr || !watcher_->waits()) return Reform();
  if (timeline_.now() >= patience_ends) {
    audit_.OnNotAllHeard(pid_);
    return Reform();
  }
  timeline_.After(kMostReaction, &process_, [this, patience_ends] {
    ReformOnceAllHaveHeard(patience_ends);
  });
}

void Replica::Reform() {
  if (setbacks_ >= kMostSetbacks) {
    audit_.Suspect(pid_);
    return Leave();
  }
  Request(
      [this, request = server::ReformRequest{scenario_.min_size, kJoinTimeout,
                                             std::exchange(to_evict_, {})}] {
        asked_ = timeline_.now();
        timeline_.Trace("r", pid_, " reforms");
        audit_.OnReform(pid_, *place_->view, request.excluded);
        job().Reform(device_, request, asked_);
        if (!scenario_.interruptions || !timeline_.random().OneIn(3)) return;
        timeline_.Trace("r", pid_, " repeats that");
        audit_.Allow(cluster::kReformGrace + server::kTick);
        audit_.Count(&Tally::repeated_reforms);
        job().RepeatReform(device_, request, asked_);
      });
}

void Replica::BeginStep() {
  if (committed_ >= scenario_.steps) {
    audit_.OnJobDone();
    return Leave();
  }
  const cluster::View& view = *place_->view;
  const uint64_t seed = Mix(Mix(scenario_.seed, view.group_key), committed_);
  const auto size = static_cast<int>(view.members.size());
  const int length = scenario_.most_length;
  script_ =
      scenario_.script ? *scenario_.script : RandomScript(seed, size, length);
  // A given script is for the whole group, which may have shrunk.
  for (Operation& operation : script_.operations) {
    if (std::ssize(operation.lengths) > size) operation.lengths.resize(size);
  }
  if (scenario_.subgroups) AddSubgroups(seed, size, length, script_);
  for (Subgroup& subgroup : script_.subgroups) {
    if (scenario_.any_order) Random(seed).Shuffle(subgroup.ranks);
  }
  if (scenario_.rings) AddRing(seed, size, length, seed % 4 != 0, script_);
  if (scenario_.delegates) Delegate(seed, script_);
  // A job that ends at once could take the resolver with it, before every
  // worker has heard of the epoch.
  if (scenario_.fragile && committed_ == 0)
    script_.operations.insert(script_.operations.begin(), Operation());
  std::erase_if(script_.operations, [this](const Operation& operation) {
    const int rank = RankIn(operation.subgroup);
    return rank < 0 || !operation.Concerns(rank);
  });
  step_ok_ = true;
  next_subgroup_ = 0;
  timeline_.After(timeline_.random().UpTo(scenario_.pause), &process_,
                  [this] { Proceed(); });
}

std::vector<int> Replica::MembersOf(std::optional<int> subgroup) const {
  return subgroup ? script_.subgroups[*subgroup].ranks : std::vector<int>();
}

int Replica::RankIn(std::optional<int> subgroup) const {
  if (!subgroup) return place_->rank;
  const std::vector<int> ranks = MembersOf(subgroup);
  const auto found = std::find(ranks.begin(), ranks.end(), place_->rank);
  return found == ranks.end() ? -1 : static_cast<int>(found - ranks.begin());
}

void Replica::Open(int subgroup, bool first_attempt) {
  ++in_flight_;
  const Subgroup& wanted = script_.subgroups[subgroup];
  auto buffers = std::make_shared<CallBuffers>(
      *this,
      Operation{.collective = Collective::kSubgroup, .subgroup = subgroup});
  server::SubgroupRequest request{
      .spec = {.parent = wanted.parent ? keys_.at(*wanted.parent) : 0,
               .ranks = wanted.ranks,
               .keeps_order = true},
      .timeout = kCallTimeout,
      .buffers = buffers,
      .on_opened = [this, subgroup](const collectives::Opening& opening) {
        keys_[subgroup] = opening.key;
      }};
  const bool dissents = first_attempt && wanted.dissenter == place_->rank;
  if (dissents) request.spec.ranks.push_back(place_->rank);
  // An attempt that was opened and then refused must be closed.
  const auto refused = keys_.extract(subgroup);
  Request([this, buffers, request, dissents,
           key = refused.empty() ? 0 : refused.mapped()] {
    timeline_.Trace("r", pid_, " opens ",
                    absl::StrJoin(request.spec.ranks, ","));
    if (dissents) audit_.Allow(collectives::kRefusalDelay + server::kTick);
    audit_.OnSubmit(buffers->receipt());
    if (key != 0)
      job().Close(device_, key, collectives::kLeft, timeline_.now());
    job().Open(device_, request, timeline_.now());
  });
}

void Replica::EndStep() {
  // Children first, so that each closes by itself.
  for (auto made = keys_.rbegin(); made != keys_.rend(); ++made) {
    Request([this, key = made->second] {
      job().Close(device_, key, collectives::kLeft, timeline_.now());
    });
  }
  keys_.clear();
  if (!scenario_.fragile) return Submit(script_.commit);
  ++committed_;
  BeginStep();
}

void Replica::Proceed() {
  while (step_ok_ && next_subgroup_ < std::ssize(script_.subgroups)) {
    const int next = next_subgroup_++;
    if (RankIn(next) < 0) continue;
    if (script_.subgroups[next].latecomer != place_->rank)
      return Open(next, /*first_attempt=*/true);
    audit_.Allow(kLateness);
    return timeline_.After(kLateness, &process_, [this, next] {
      Open(next, /*first_attempt=*/true);
    });
  }
  std::vector<Operation>& left = script_.operations;
  if (left.empty() || !step_ok_) return EndStep();
  do {
    const std::optional<int64_t> key =
        left[script_.at_once ? timeline_.random().Below(left.size()) : 0].key;
    const auto next = std::find_if(
        left.begin(), left.end(),
        [&](const Operation& operation) { return operation.key == key; });
    Submit(*next);
    left.erase(next);
  } while (script_.at_once && !left.empty());
}

void Replica::Submit(const Operation& operation) {
  ++in_flight_;
  auto buffers = std::make_shared<CallBuffers>(*this, operation);
  const bool is_ordered = !operation.key && !operation.subgroup &&
                          operation.collective != Collective::kSend;
  buffers->receipt().doomed = doomed_ && is_ordered;
  if (operation.BreaksGroup()) {
    audit_.OnFatalMismatch(place_->view->group_key, operation.Culprits());
    doomed_ |= is_ordered;
  }
  collectives::Submission submission;
  submission.descriptor = operation.DescriptorOf(buffers->receipt().rank);
  if (operation.subgroup) submission.group = keys_.at(*operation.subgroup);
  if (operation.collective == Collective::kSend) ++sends_in_flight_;
  submission.key = operation.key;
  submission.asynchronous = script_.at_once;
  submission.timeout = kCallTimeout;
  submission.buffers = buffers;
  if (scenario_.script || !timeline_.random().OneIn(8)) {
    submission.input = buffers->whole_input();
  }
  Request([this, buffers, submission]() mutable {
    collectives::Descriptor& descriptor = submission.descriptor;
    timeline_.Trace("r", pid_, " calls ", descriptor.traits().name);
    audit_.OnSubmit(buffers->receipt());
    if (descriptor.collective == Collective::kCommit) {
      const bool joiners = job().membership().join_status().joiners > 0;
      descriptor.vote &= step_ok_ && !(joiners && ++welcomes_ <= kMostWelcomes);
      audit_.OnVote(buffers->receipt(), descriptor.vote);
    }
    job().Submit(device_, std::move(submission), timeline_.now());
  });
}

void Replica::OnCallEnded(const Operation& operation, bool ok) {
  --in_flight_;
  if (operation.collective == Collective::kSend) --sends_in_flight_;
  if (quitting_) return;
  if (scenario_.fragile && !ok) {
    quitting_ = true;
    timeline_.After(timeline_.random().UpTo(kMostReaction), &process_,
                    [this] { Quit(); });
  } else if (operation.collective != Collective::kCommit) {
    step_ok_ &= ok;
    if (!ok && operation.subgroup) audit_.OnSkip(place_->view->group_key);
    if (in_flight_ == 0) Proceed();
  } else if (ok) {
    ++committed_;
    BeginStep();
  } else {
    // Two workers that are cut off from each other alone fail epoch after
    // epoch.
    if (!step_ok_ && !audit_.AwaitsRepair()) ++setbacks_;
    ReformOnceAllHaveHeard(timeline_.now() + kPatience);
  }
}

// A death after a mere timeout or abort would be the replica's own fault.
void Replica::Quit() {
  if (sends_in_flight_ > 0) audit_.Count(&Tally::quits_with_sends);
  const int way = timeline_.random().Below(4);
  if (way == 0) return Reform();
  if (way == 1) Abort();
  Detach(way == 2 && told_of_loss_ ? "died" : collectives::kLeft);
}

void Replica::Leave() { Detach(collectives::kLeft); }

void Replica::Detach(absl::string_view how) {
  process_.alive = false;
  Request([this, how] {
    timeline_.Trace("r", pid_, " has ", how);
    daemon_.node().Detach(device_, how, timeline_.now());
    detached_ = true;
    left_ = true;
    on_left_();
  });
}

void Replica::Abort() {
  const bool own = scenario_.fragile && !keys_.empty() && pid_ % 2 == 0;
  Request([this, key = own ? keys_.begin()->second : 0] {
    job().Abort(device_, key, "fault", timeline_.now());
  });
}

void Replica::Crash() {
  process_.alive = false;
  Request([this] {
    daemon_.node().Detach(device_, "died", timeline_.now());
    detached_ = true;
  });
}

}  // namespace muster::sim
