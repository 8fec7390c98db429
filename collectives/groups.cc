#include "collectives/groups.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "collectives/fault.h"
#include "collectives/limits.h"
#include "collectives/mismatch.h"

namespace muster::collectives {
namespace {

absl::Status Ended() {
  return absl::UnavailableError(
      "The subgroup has ended: it or its parent was closed, or has reformed.");
}

// Null unless the frame tells of the departure of one of its sender's replicas.
const Departure* DepartureIn(const Frame::Body& body, const Roster& roster,
                             int worker_id) {
  const auto* departure = std::get_if<Departure>(&body);
  const bool sound =
      departure != nullptr && departure->rank >= 0 &&
      departure->rank < roster.size() &&
      roster.workers[roster.members[departure->rank].worker].id == worker_id;
  return sound ? departure : nullptr;
}

// A departure keeps its order among the calls of other groups, as a Break does
// not.
absl::Status BreakageIn(const Frame::Body& body) {
  if (const auto* broke = std::get_if<Break>(&body)) return broke->error;
  const auto* departure = std::get_if<Departure>(&body);
  return departure != nullptr && departure->broken ? departure->error
                                                   : absl::OkStatus();
}

bool IsCreation(const Frame::Body& body) {
  const auto* row = std::get_if<Row>(&body);
  return row != nullptr && !row->descriptors.empty() &&
         *row->descriptors.front() == CreationOf({}).descriptor;
}

// Makes `ranks` the members that the caller most likely meant, so that they can
// be told. Returns what was wrong with them.
absl::Status MendRanks(const Roster& parent, int caller,
                       std::vector<int>& ranks) {
  absl::Status status;
  const auto in_parent = [&](int rank) { return parent.FromWorld({rank}); };
  if (std::erase_if(ranks, [&](int rank) { return in_parent(rank).empty(); }) >
      0) {
    status = Invalid("a subgroup takes different ranks from 0 to ",
                     parent.size() - 1, ", but another was given");
  }
  if (std::count(ranks.begin(), ranks.end(), caller) == 0) {
    status.Update(Invalid("a subgroup's ranks must include the caller's own, ",
                          in_parent(caller).front()));
    ranks.push_back(caller);
  }
  std::sort(ranks.begin(), ranks.end());
  if (const auto twice = std::adjacent_find(ranks.begin(), ranks.end());
      twice != ranks.end()) {
    status.Update(Invalid("a subgroup takes different ranks, but ",
                          in_parent(*twice).front(), " was given twice"));
  }
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return status;
}

template <typename... Parts>
absl::Status PastLimit(const Parts&... parts) {
  return absl::ResourceExhaustedError(absl::StrCat(parts...));
}

absl::Status ExplainRefusal(const Roster& roster, int world_rank,
                            const absl::Status& reason) {
  return Report(
      reason.code(),
      absl::StrCat(absl::IsResourceExhausted(reason) ? "Limit exceeded in "
                                                     : "Bad argument in ",
                   Title(roster, CreationOf({}).descriptor, {}), "."),
      roster,
      {{roster.FromWorld({world_rank}).front(), true,
        std::string(reason.message())}});
}

}  // namespace

Submission CreationOf(const Opening& opening) {
  // With a key, so that the subgroup's first call is its number 1.
  return {.descriptor = {.collective = Collective::kSubgroup},
          .key = std::numeric_limits<int64_t>::min(),
          .group = opening.key};
}

int Groups::Subgroup::RankOf(int world_rank) const {
  const auto found = std::lower_bound(ranks.begin(), ranks.end(), world_rank);
  if (found == ranks.end() || *found != world_rank) return -1;
  return static_cast<int>(found - ranks.begin());
}

Groups::Groups(Roster world, Outbox& outbox, Journal& journal, Team& team,
               Gpus* gpus)
    : outbox_(outbox),
      journal_(journal),
      team_(team),
      gpus_(gpus),
      world_(std::move(world), outbox, journal, team, gpus, last_errors_,
             Outside(0)),
      attempts_(world_.roster().local().ranks) {}

const Epoch* Groups::Find(uint64_t key) const {
  if (key == 0) return &world_;
  const auto found = subgroups_.find(key);
  return found == subgroups_.end() ? nullptr : found->second.epoch.get();
}

Groups::Family& Groups::FamilyOf(uint64_t key) {
  return key == 0 ? family_ : subgroups_.at(key).family;
}

std::optional<absl::Status> Groups::LookUp(uint64_t key) const {
  if (const Epoch* epoch = Find(key)) return epoch->error();
  const bool begun =
      std::any_of(early_.begin(), early_.end(),
                  [key](const EarlyFrame& early) { return early.key == key; });
  return begun ? std::optional(absl::OkStatus()) : std::nullopt;
}

std::optional<Groups::Answer> Groups::Open(int rank, const SubgroupSpec& spec,
                                           bool may_wait, absl::Time now) {
  const Epoch* parent = Find(spec.parent);
  if (parent == nullptr || FamilyOf(spec.parent).departures.contains(rank) ||
      (spec.parent != 0 &&
       !subgroups_.at(spec.parent).present.contains(rank))) {
    return Answer{Ended()};
  }
  std::vector<int> ranks = spec.ranks;
  absl::Status refusal = spec.refusal;
  refusal.Update(MendRanks(parent->roster(), rank, ranks));
  Attempts::Request request{
      .local = rank - world_.roster().local().first_rank,
      .kind = Attempts::KindOf(parent->roster().key, ranks, spec.name),
      .parent_calls =
          parent->entered(parent->roster().FromWorld({rank}).front()),
      .may_wait = may_wait};
  if (spec.name.size() > kMaxNameBytes) {
    refusal.Update(PastLimit("a name may have ", kMaxNameBytes, " bytes"));
  } else if (!attempts_.HasRoom(request.local, request.kind)) {
    refusal.Update(PastLimit("a replica may make ", kMaxSubgroupKinds,
                             " different subgroups in an epoch"));
  }
  request.refused = !refusal.ok();
  const std::optional<Attempts::Turn> turn = attempts_.Take(
      request, now, [this](uint64_t key) { return LookUp(key); });
  if (!turn) return std::nullopt;

  Roster roster = RosterOf(parent->roster(), ranks, spec.name);
  roster.key = turn->key;
  if (turn->failure.ok() && !subgroups_.contains(turn->key) &&
      subgroups_.size() >= kMaxSubgroups) {
    refusal.Update(
        PastLimit("a worker may have ", kMaxSubgroups, " subgroups open"));
  }
  if (!refusal.ok()) {
    const absl::Status error = ExplainRefusal(roster, rank, refusal);
    Refuse(roster, {error, request.parent_calls}, now);
    return Answer{Tell(rank, spec.parent, CauseOf(roster, error), now),
                  ranks.size() > 1 ? kRefusalDelay : absl::ZeroDuration()};
  }
  if (const absl::Status& error = turn->failure; !error.ok()) {
    const absl::Status cause = CauseOf(roster, error);
    return Answer{
        Tell(rank, spec.parent,
             Carrying(Fault(error.code(), error.message(), RanksAtFault(cause)),
                      cause),
             now)};
  }
  return Answer{Enter(rank, FamilyOf(spec.parent), std::move(roster), now)};
}

absl::Status Groups::Tell(int rank, uint64_t parent, const absl::Status& error,
                          absl::Time now) {
  const absl::Status cause = CauseOf(world_.roster(), error);
  if (absl::IsUnavailable(error)) {
    last_errors_.Note(rank, cause, LastErrors::Kind::kLoss,
                      /*asynchronous=*/false, now);
  } else if (absl::IsDeadlineExceeded(error) || absl::IsCancelled(error)) {
    last_errors_.Note(rank, cause, LastErrors::Kind::kGivenUp,
                      /*asynchronous=*/false, now);
  }
  const Epoch* epoch = Find(parent);
  return Fault(error.code(), error.message(),
               epoch != nullptr ? epoch->roster().FromWorld(RanksAtFault(error))
                                : std::vector<int>());
}

Roster Groups::RosterOf(const Roster& parent, const std::vector<int>& ranks,
                        absl::string_view name) const {
  const Roster& world = world_.roster();
  Roster roster{.group = name.empty() ? absl::StrCat(FormatRanks(ranks), " of ",
                                                     world.group)
                                      : Printable(name, kMaxNameBytes),
                .parent = &parent,
                .epoch = world.epoch,
                .segment_bytes = world.segment_bytes,
                .inline_bytes = world.inline_bytes};
  for (const int rank : ranks) {
    const Roster::Worker& worker = world.workers[world.members[rank].worker];
    Roster::Member member = world.members[rank];
    member.label =
        absl::StrCat(world.group, " rank ", rank, ", ", member.label);
    roster.Add(worker.id, worker.task, std::move(member));
  }
  roster.self = roster.FindWorker(world.local().id);
  return roster;
}

void Groups::Refuse(const Roster& roster, const Refusal& refusal,
                    absl::Time now) {
  OnRefusal(roster.key, refusal, now);
  for (const Roster::Worker& worker : roster.workers) {
    if (worker.id != roster.local().id)
      outbox_.Send(worker.id, {roster.key, roster.epoch, refusal});
  }
}

void Groups::OnRefusal(uint64_t key, const Refusal& refusal, absl::Time now) {
  attempts_.NoteFailure(key, {refusal.error, now, refusal.parent_calls});
  std::erase_if(early_,
                [key](const EarlyFrame& early) { return early.key == key; });
  if (const auto found = subgroups_.find(key); found != subgroups_.end())
    found->second.epoch->Fail(refusal.error, now);
}

Opening Groups::Enter(int rank, Family& parent, Roster roster, absl::Time now) {
  const uint64_t key = roster.key;
  Subgroup& subgroup = subgroups_[key];
  subgroup.present.insert(rank);
  if (++subgroup.opened == 1) {
    for (const Roster::Member& member : roster.members)
      subgroup.ranks.push_back(member.world_rank);
    subgroup.parent = &parent;
    subgroup.epoch =
        std::make_unique<Epoch>(std::move(roster), outbox_, journal_, team_,
                                gpus_, last_errors_, Outside(key));
    parent.children.insert(key);
    CatchUp(key, now);
  }
  const Roster& made = subgroup.epoch->roster();
  return {key, subgroup.RankOf(rank), subgroup.ranks,
          made.InlineLimit(made.self)};
}

void Groups::CatchUp(uint64_t key, absl::Time now) {
  const Subgroup& subgroup = subgroups_.at(key);
  Epoch& epoch = *subgroup.epoch;
  for (EarlyFrame& early : early_) {
    if (early.key == key)
      epoch.Receive(early.worker_id, std::move(early.body), now);
  }
  std::erase_if(early_,
                [key](const EarlyFrame& early) { return early.key == key; });
  for (const int rank : subgroup.parent->oldest_first)
    TellOfDeparture(key, subgroup.parent->departures.at(rank), now);
  for (const auto& [id, why] : lost_links_) epoch.LoseLink(id, why, now);
  for (const auto& [id, why] : lost_workers_) epoch.LoseWorker(id, why, now);
  if (!failure_.ok()) epoch.Fail(failure_, now);
}

// Peers hear of the subgroups first, and then by the parent's departure of
// those that were never made here.
bool Groups::Spread(Family& family, const Departure& departure,
                    absl::Time now) {
  if (!family.departures.try_emplace(departure.rank, departure).second) {
    return false;
  }
  family.oldest_first.push_back(departure.rank);
  for (auto next = family.children.begin(); next != family.children.end();) {
    TellOfDeparture(*next++, departure, now);
  }
  return true;
}

void Groups::TellOfDeparture(uint64_t key, const Departure& departure,
                             absl::Time now) {
  Subgroup& subgroup = subgroups_.at(key);
  const int rank = subgroup.RankOf(departure.rank);
  if (rank < 0 || !Spread(subgroup.family, departure, now)) return;
  const Roster& roster = subgroup.epoch->roster();
  if (!roster.IsLocal(rank)) {
    return subgroup.epoch->Receive(
        roster.workers[roster.members[rank].worker].id,
        Departure{.rank = rank,
                  .deed = departure.deed,
                  .orderly = departure.orderly,
                  .cause = departure.cause},
        now);
  }
  subgroup.epoch->Leave(rank, departure.deed, now);
  subgroup.present.erase(departure.rank);
  if (!subgroup.present.empty()) return;
  if (subgroup.opened < roster.local().ranks)
    attempts_.NoteFailure(key, {subgroup.epoch->error(), now});
  subgroup.parent->children.erase(key);
  subgroups_.erase(key);
}

void Groups::Close(int rank, uint64_t key, absl::string_view how,
                   absl::Time now) {
  if (!subgroups_.contains(key)) return;
  TellOfDeparture(key, {rank, std::string(how), how == kLeft}, now);
}

void Groups::Submit(int rank, Submission submission, absl::Time now) {
  if (submission.group == 0)
    return world_.Submit(rank, std::move(submission), now);
  const auto found = subgroups_.find(submission.group);
  if (found == subgroups_.end() || found->second.RankOf(rank) < 0) {
    return submission.TurnAway(Ended());
  }
  Epoch& epoch = *found->second.epoch;
  const int member = found->second.RankOf(rank);
  // A worker that has yet to make the subgroup would drop the call's frames.
  if (submission.descriptor.collective != Collective::kSubgroup &&
      !epoch.calls().empty() &&
      epoch.calls().front().AnyDescriptor(epoch.roster()).collective ==
          Collective::kSubgroup) {
    epoch.Abort(member, "it made a call before all members had come", now);
  }
  epoch.Submit(member, std::move(submission), now);
}

void Groups::Cancel(int rank, const Port& port, absl::Time now) {
  world_.Cancel(rank, port, now);
  for (auto& [key, subgroup] : subgroups_) {
    const int member = subgroup.RankOf(rank);
    if (member >= 0) subgroup.epoch->Cancel(member, port, now);
  }
}

void Groups::Abort(int rank, uint64_t key, absl::string_view reason,
                   absl::Time now) {
  if (key == 0) return world_.Abort(rank, reason, now);
  const auto found = subgroups_.find(key);
  if (found == subgroups_.end() || found->second.RankOf(rank) < 0) return;
  found->second.epoch->Abort(found->second.RankOf(rank), reason, now);
}

void Groups::Leave(int rank, absl::string_view how, absl::Time now) {
  Spread(family_, {rank, std::string(how), how == kLeft}, now);
  world_.Leave(rank, how, now);
}

void Groups::Receive(int worker_id, uint64_t key, Frame::Body body,
                     absl::Time now) {
  if (key == world_.roster().key) {
    if (const auto* departure = DepartureIn(body, world_.roster(), worker_id)) {
      Spread(family_, *departure, now);
    } else if (std::holds_alternative<Farewell>(body)) {
      for (auto& entry : subgroups_) {
        entry.second.epoch->Receive(worker_id, body, now);
      }
    }
    return world_.Receive(worker_id, std::move(body), now);
  }
  if (!lost_workers_.empty() && IsCreation(body)) RepeatLoss(worker_id, key);
  if (const auto* refusal = std::get_if<Refusal>(&body)) {
    return OnRefusal(key, *refusal, now);
  }
  const auto found = subgroups_.find(key);
  if (found == subgroups_.end()) {
    return ReceiveUnknown(worker_id, key, std::move(body), now);
  }
  Subgroup& subgroup = found->second;
  if (const auto* departure =
          DepartureIn(body, subgroup.epoch->roster(), worker_id)) {
    Departure in_world = *departure;
    in_world.rank = subgroup.ranks[departure->rank];
    Spread(subgroup.family, in_world, now);
  }
  subgroup.epoch->Receive(worker_id, std::move(body), now);
}

// A worker that was given up may not know, if its links were down at the time.
void Groups::RepeatLoss(int worker_id, uint64_t key) {
  const Roster& world = world_.roster();
  for (const auto& [id, why] : lost_workers_) {
    if (id != worker_id) continue;
    const int worker = world.FindWorker(id);
    const std::vector<int> ranks = world.RanksOn(worker);
    const std::string message = absl::StrCat(
        "Peer lost in group \"", world.group, "\": ", world.Describe(ranks),
        " cannot be reached, as ", world.workers[worker].task, " ", why, ".");
    outbox_.Send(id, {key, world.epoch,
                      Break{Carrying(absl::UnavailableError(message),
                                     Fault(absl::StatusCode::kUnavailable,
                                           message, ranks))}});
  }
}

// Until a subgroup's members have all met, a peer can only have asked to meet
// or given up. All else is for one that has ended here.
void Groups::ReceiveUnknown(int worker_id, uint64_t key, Frame::Body body,
                            absl::Time now) {
  const Roster& world = world_.roster();
  if (const auto* inquiry = std::get_if<Inquiry>(&body)) {
    Testimony testimony{.id = inquiry->id, .no_such_group = true};
    for (const int rank : world.RanksOn(world.self)) {
      if (auto holdup = HoldupOutside(key, rank, now))
        testimony.holdups.push_back(*std::move(holdup));
    }
    outbox_.Send(worker_id, {key, world.epoch, std::move(testimony)});
  } else if (const absl::Status error = BreakageIn(body); !error.ok()) {
    attempts_.NoteFailure(key, {error, now});
    std::erase_if(early_,
                  [key](const EarlyFrame& early) { return early.key == key; });
  } else if (IsCreation(body) && !attempts_.HasFailed(key)) {
    if (early_.size() == size_t{16} * kMaxSubgroups) early_.pop_front();
    early_.push_back({worker_id, key, std::move(body)});
  }
}

std::optional<Testimony::Holdup> Groups::HoldupOutside(uint64_t key, int rank,
                                                       absl::Time now) const {
  std::optional<Testimony::Holdup> found;
  const Epoch* own = Find(key);
  ForEach([&](const Epoch& epoch) {
    const Roster& roster = epoch.roster();
    const std::vector<int> member = roster.FromWorld({rank});
    if (&epoch == own || epoch.broken() || member.empty()) return;
    auto holdup = epoch.inquest().TestifyElsewhere(
        member.front() - roster.local().first_rank, now);
    if (holdup && (!found || !holdup->absent)) found = std::move(holdup);
  });
  const absl::Status cause = last_errors_.Of(rank);
  if (found || cause.ok()) return found;
  const absl::string_view message = cause.message();
  return Testimony::Holdup{
      rank, true,
      absl::StrCat("it had been told: ", message.substr(0, message.find('\n'))),
      true, RanksAtFault(cause)};
}

Inquest::Elsewhere Groups::Outside(uint64_t key) const {
  return [this, key](int rank, absl::Time now) {
    return HoldupOutside(key, rank, now);
  };
}

void Groups::LoseWorker(int worker_id, absl::string_view why, absl::Time now) {
  const Roster& world = world_.roster();
  const int worker = world.FindWorker(worker_id);
  if (worker < 0 || world_.has_exited(worker)) return;
  if (std::none_of(lost_workers_.begin(), lost_workers_.end(),
                   [&](const auto& lost) { return lost.first == worker_id; })) {
    lost_workers_.emplace_back(worker_id, why);
  }
  world_.LoseWorker(worker_id, why, now);
  for (auto& entry : subgroups_)
    entry.second.epoch->LoseWorker(worker_id, why, now);
}

void Groups::LoseLink(int worker_id, absl::string_view why, absl::Time now) {
  const int worker = world_.roster().FindWorker(worker_id);
  if (worker < 0 || world_.has_exited(worker)) return;
  lost_links_.try_emplace(worker_id, why);
  world_.LoseLink(worker_id, why, now);
  for (auto& entry : subgroups_)
    entry.second.epoch->LoseLink(worker_id, why, now);
}

void Groups::Fail(const absl::Status& error, absl::Time now) {
  failure_.Update(error);
  world_.Fail(error, now);
  for (auto& entry : subgroups_) entry.second.epoch->Fail(error, now);
}

bool Groups::Advance(absl::Time now) {
  bool progressed = world_.Advance(now);
  for (auto& entry : subgroups_) progressed |= entry.second.epoch->Advance(now);
  return progressed;
}

void Groups::Tick(absl::Time now) {
  world_.Tick(now);
  for (auto& entry : subgroups_) entry.second.epoch->Tick(now);
}

void Groups::ExtendTimeouts(int rank, absl::Duration by) {
  world_.ExtendTimeouts(rank, by);
  for (auto& [key, subgroup] : subgroups_) {
    const int member = subgroup.RankOf(rank);
    if (member >= 0) subgroup.epoch->ExtendTimeouts(member, by);
  }
}

bool Groups::AreAllBroken() const {
  bool broken = true;
  ForEach([&](const Epoch& epoch) { broken &= epoch.broken(); });
  return broken;
}

void Groups::ForEach(absl::FunctionRef<void(const Epoch&)> visit) const {
  visit(world_);
  for (const auto& entry : subgroups_) visit(*entry.second.epoch);
}

bool Groups::in_call() const {
  return world_.in_call() || std::any_of(subgroups_.begin(), subgroups_.end(),
                                         [](const auto& entry) {
                                           return entry.second.epoch->in_call();
                                         });
}

absl::Status Groups::CheckAvailable(int count) const {
  const std::map<int, Departure>& departures = family_.departures;
  const bool orderly =
      std::all_of(departures.begin(), departures.end(),
                  [](const auto& entry) { return entry.second.orderly; });
  const bool enough =
      std::cmp_less_equal(count + departures.size(), world_.roster().size());
  return orderly && enough && lost_workers_.empty() && failure_.ok()
             ? absl::OkStatus()
             : world_.error();
}

}  // namespace muster::collectives
