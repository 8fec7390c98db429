#include "collectives/group_table.h"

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
const Departure* DepartureIn(const Frame::Body& body, const GroupView& view,
                             int worker_id) {
  const auto* departure = std::get_if<Departure>(&body);
  const bool sound =
      departure != nullptr && departure->rank >= 0 &&
      departure->rank < view.size() &&
      view.workers[view.members[departure->rank].worker].id == worker_id;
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
absl::Status MendRanks(const GroupView& parent, int caller,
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

absl::Status ExplainRefusal(const GroupView& view, int world_rank,
                            const absl::Status& reason) {
  return ErrorWithFindings(
      reason.code(),
      absl::StrCat(absl::IsResourceExhausted(reason) ? "Limit exceeded in "
                                                     : "Bad argument in ",
                   Title(view, CreationOf({}).descriptor, {}), "."),
      view,
      {{view.FromWorld({world_rank}).front(), true,
        std::string(reason.message())}});
}

}  // namespace

Submission CreationOf(const Opening& opening) {
  // With a key, so that the subgroup's first call is its number 1.
  return {.descriptor = {.collective = Collective::kSubgroup},
          .key = std::numeric_limits<int64_t>::min(),
          .group = opening.key};
}

int GroupTable::Subgroup::RankOf(int world_rank) const {
  const auto found = std::lower_bound(ranks.begin(), ranks.end(), world_rank);
  if (found == ranks.end() || *found != world_rank) return -1;
  return static_cast<int>(found - ranks.begin());
}

GroupTable::GroupTable(GroupView world, Outbox& outbox,
                       FlightRecorder& recorder, ThreadPool& pool, Gpus* gpus)
    : outbox_(outbox),
      recorder_(recorder),
      pool_(pool),
      gpus_(gpus),
      world_(std::move(world), outbox, recorder, pool, gpus, last_errors_,
             Outside(0)),
      attempts_(world_.view().local().ranks) {}

const GroupState* GroupTable::Find(uint64_t key) const {
  if (key == 0) return &world_;
  const auto found = subgroups_.find(key);
  return found == subgroups_.end() ? nullptr : found->second.epoch.get();
}

GroupTable::Family& GroupTable::FamilyOf(uint64_t key) {
  return key == 0 ? family_ : subgroups_.at(key).family;
}

std::optional<absl::Status> GroupTable::LookUp(uint64_t key) const {
  if (const GroupState* epoch = Find(key)) return epoch->error();
  const bool begun =
      std::any_of(early_.begin(), early_.end(),
                  [key](const EarlyFrame& early) { return early.key == key; });
  return begun ? std::optional(absl::OkStatus()) : std::nullopt;
}

std::optional<GroupTable::Answer> GroupTable::Open(int rank,
                                                   const SubgroupSpec& spec,
                                                   bool may_wait,
                                                   absl::Time now) {
  const GroupState* parent = Find(spec.parent);
  if (parent == nullptr || FamilyOf(spec.parent).departures.contains(rank) ||
      (spec.parent != 0 &&
       !subgroups_.at(spec.parent).present.contains(rank))) {
    return Answer{Ended()};
  }
  std::vector<int> ranks = spec.ranks;
  absl::Status refusal = spec.refusal;
  refusal.Update(MendRanks(parent->view(), rank, ranks));
  Attempts::Request request{
      .local = rank - world_.view().local().first_rank,
      .kind = Attempts::KindOf(parent->view().key, ranks, spec.name),
      .parent_calls = parent->entered(parent->view().FromWorld({rank}).front()),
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

  GroupView view = ViewOf(parent->view(), ranks, spec.name);
  view.key = turn->key;
  if (turn->failure.ok() && !subgroups_.contains(turn->key) &&
      subgroups_.size() >= kMaxSubgroups) {
    refusal.Update(
        PastLimit("a worker may have ", kMaxSubgroups, " subgroups open"));
  }
  if (!refusal.ok()) {
    const absl::Status error = ExplainRefusal(view, rank, refusal);
    Refuse(view, {error, request.parent_calls}, now);
    return Answer{Tell(rank, spec.parent, CauseOf(view, error), now),
                  ranks.size() > 1 ? kRefusalDelay : absl::ZeroDuration()};
  }
  if (const absl::Status& error = turn->failure; !error.ok()) {
    const absl::Status cause = CauseOf(view, error);
    return Answer{
        Tell(rank, spec.parent,
             Carrying(Fault(error.code(), error.message(), RanksAtFault(cause)),
                      cause),
             now)};
  }
  return Answer{Enter(rank, FamilyOf(spec.parent), std::move(view), now)};
}

absl::Status GroupTable::Tell(int rank, uint64_t parent,
                              const absl::Status& error, absl::Time now) {
  const absl::Status cause = CauseOf(world_.view(), error);
  if (absl::IsUnavailable(error)) {
    last_errors_.Note(rank, cause, LastErrors::Kind::kLoss,
                      /*asynchronous=*/false, now);
  } else if (absl::IsDeadlineExceeded(error) || absl::IsCancelled(error)) {
    last_errors_.Note(rank, cause, LastErrors::Kind::kGivenUp,
                      /*asynchronous=*/false, now);
  }
  const GroupState* epoch = Find(parent);
  return Fault(error.code(), error.message(),
               epoch != nullptr ? epoch->view().FromWorld(RanksAtFault(error))
                                : std::vector<int>());
}

GroupView GroupTable::ViewOf(const GroupView& parent,
                             const std::vector<int>& ranks,
                             absl::string_view name) const {
  const GroupView& world = world_.view();
  GroupView view{.name = name.empty() ? absl::StrCat(FormatRanks(ranks), " of ",
                                                     world.name)
                                      : Printable(name, kMaxNameBytes),
                 .parent = &parent,
                 .epoch = world.epoch,
                 .segment_bytes = world.segment_bytes,
                 .inline_bytes = world.inline_bytes};
  for (const int rank : ranks) {
    const GroupView::Worker& worker = world.workers[world.members[rank].worker];
    GroupView::Member member = world.members[rank];
    member.label = absl::StrCat(world.name, " rank ", rank, ", ", member.label);
    view.Add(worker.id, worker.task, std::move(member));
  }
  view.self = view.FindWorker(world.local().id);
  return view;
}

void GroupTable::Refuse(const GroupView& view, const Refusal& refusal,
                        absl::Time now) {
  OnRefusal(view.key, refusal, now);
  for (const GroupView::Worker& worker : view.workers) {
    if (worker.id != view.local().id)
      outbox_.Send(worker.id, {view.key, view.epoch, refusal});
  }
}

void GroupTable::OnRefusal(uint64_t key, const Refusal& refusal,
                           absl::Time now) {
  attempts_.NoteFailure(key, {refusal.error, now, refusal.parent_calls});
  std::erase_if(early_,
                [key](const EarlyFrame& early) { return early.key == key; });
  if (const auto found = subgroups_.find(key); found != subgroups_.end())
    found->second.epoch->Fail(refusal.error, now);
}

Opening GroupTable::Enter(int rank, Family& parent, GroupView view,
                          absl::Time now) {
  const uint64_t key = view.key;
  Subgroup& subgroup = subgroups_[key];
  subgroup.present.insert(rank);
  if (++subgroup.opened == 1) {
    for (const GroupView::Member& member : view.members)
      subgroup.ranks.push_back(member.world_rank);
    subgroup.parent = &parent;
    subgroup.epoch =
        std::make_unique<GroupState>(std::move(view), outbox_, recorder_, pool_,
                                     gpus_, last_errors_, Outside(key));
    parent.children.insert(key);
    CatchUp(key, now);
  }
  const GroupView& made = subgroup.epoch->view();
  return {key, subgroup.RankOf(rank), subgroup.ranks,
          made.InlineLimit(made.self)};
}

void GroupTable::CatchUp(uint64_t key, absl::Time now) {
  const Subgroup& subgroup = subgroups_.at(key);
  GroupState& epoch = *subgroup.epoch;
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
bool GroupTable::Spread(Family& family, const Departure& departure,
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

void GroupTable::TellOfDeparture(uint64_t key, const Departure& departure,
                                 absl::Time now) {
  Subgroup& subgroup = subgroups_.at(key);
  const int rank = subgroup.RankOf(departure.rank);
  if (rank < 0 || !Spread(subgroup.family, departure, now)) return;
  const GroupView& view = subgroup.epoch->view();
  if (!view.IsLocal(rank)) {
    return subgroup.epoch->Receive(view.workers[view.members[rank].worker].id,
                                   Departure{.rank = rank,
                                             .event = departure.event,
                                             .orderly = departure.orderly,
                                             .cause = departure.cause},
                                   now);
  }
  subgroup.epoch->Leave(rank, departure.event, now);
  subgroup.present.erase(departure.rank);
  if (!subgroup.present.empty()) return;
  if (subgroup.opened < view.local().ranks)
    attempts_.NoteFailure(key, {subgroup.epoch->error(), now});
  subgroup.parent->children.erase(key);
  subgroups_.erase(key);
}

void GroupTable::Close(int rank, uint64_t key, absl::string_view how,
                       absl::Time now) {
  if (!subgroups_.contains(key)) return;
  TellOfDeparture(key, {rank, std::string(how), how == kLeft}, now);
}

void GroupTable::Submit(int rank, Submission submission, absl::Time now) {
  if (submission.group == 0)
    return world_.Submit(rank, std::move(submission), now);
  const auto found = subgroups_.find(submission.group);
  if (found == subgroups_.end() || found->second.RankOf(rank) < 0) {
    return submission.TurnAway(Ended());
  }
  GroupState& epoch = *found->second.epoch;
  const int member = found->second.RankOf(rank);
  // A worker that has yet to make the subgroup would drop the call's frames.
  if (submission.descriptor.collective != Collective::kSubgroup &&
      !epoch.calls().empty() &&
      epoch.calls().front().AnyDescriptor(epoch.view()).collective ==
          Collective::kSubgroup) {
    epoch.Abort(member, "it made a call before all members had come", now);
  }
  epoch.Submit(member, std::move(submission), now);
}

void GroupTable::Cancel(int rank, const CallBuffers& buffers, absl::Time now) {
  world_.Cancel(rank, buffers, now);
  for (auto& [key, subgroup] : subgroups_) {
    const int member = subgroup.RankOf(rank);
    if (member >= 0) subgroup.epoch->Cancel(member, buffers, now);
  }
}

void GroupTable::Abort(int rank, uint64_t key, absl::string_view reason,
                       absl::Time now) {
  if (key == 0) return world_.Abort(rank, reason, now);
  const auto found = subgroups_.find(key);
  if (found == subgroups_.end() || found->second.RankOf(rank) < 0) return;
  found->second.epoch->Abort(found->second.RankOf(rank), reason, now);
}

void GroupTable::Leave(int rank, absl::string_view how, absl::Time now) {
  Spread(family_, {rank, std::string(how), how == kLeft}, now);
  world_.Leave(rank, how, now);
}

void GroupTable::Receive(int worker_id, uint64_t key, Frame::Body body,
                         absl::Time now) {
  if (key == world_.view().key) {
    if (const auto* departure = DepartureIn(body, world_.view(), worker_id)) {
      Spread(family_, *departure, now);
    } else if (std::holds_alternative<Goodbye>(body)) {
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
          DepartureIn(body, subgroup.epoch->view(), worker_id)) {
    Departure in_world = *departure;
    in_world.rank = subgroup.ranks[departure->rank];
    Spread(subgroup.family, in_world, now);
  }
  subgroup.epoch->Receive(worker_id, std::move(body), now);
}

// A worker that was given up may not know, if its links were down at the time.
void GroupTable::RepeatLoss(int worker_id, uint64_t key) {
  const GroupView& world = world_.view();
  for (const auto& [id, why] : lost_workers_) {
    if (id != worker_id) continue;
    const int worker = world.FindWorker(id);
    const std::vector<int> ranks = world.RanksOn(worker);
    const std::string message = absl::StrCat(
        "Peer lost in group \"", world.name, "\": ", world.Describe(ranks),
        " cannot be reached, as ", world.workers[worker].task, " ", why, ".");
    outbox_.Send(id, {key, world.epoch,
                      Break{Carrying(absl::UnavailableError(message),
                                     Fault(absl::StatusCode::kUnavailable,
                                           message, ranks))}});
  }
}

// Until a subgroup's members have all met, a peer can only have asked to meet
// or given up. All else is for one that has ended here.
void GroupTable::ReceiveUnknown(int worker_id, uint64_t key, Frame::Body body,
                                absl::Time now) {
  const GroupView& world = world_.view();
  if (const auto* stall_query = std::get_if<StallQuery>(&body)) {
    StallReport stall_report{.id = stall_query->id, .no_such_group = true};
    for (const int rank : world.RanksOn(world.self)) {
      if (auto stalled = FindStallOutside(key, rank, now))
        stall_report.stalled_ranks.push_back(*std::move(stalled));
    }
    outbox_.Send(worker_id, {key, world.epoch, std::move(stall_report)});
  } else if (const absl::Status error = BreakageIn(body); !error.ok()) {
    attempts_.NoteFailure(key, {error, now});
    std::erase_if(early_,
                  [key](const EarlyFrame& early) { return early.key == key; });
  } else if (IsCreation(body) && !attempts_.HasFailed(key)) {
    if (early_.size() == size_t{16} * kMaxSubgroups) early_.pop_front();
    early_.push_back({worker_id, key, std::move(body)});
  }
}

std::optional<StallReport::StalledRank> GroupTable::FindStallOutside(
    uint64_t key, int rank, absl::Time now) const {
  std::optional<StallReport::StalledRank> found;
  const GroupState* own = Find(key);
  ForEach([&](const GroupState& epoch) {
    const GroupView& view = epoch.view();
    const std::vector<int> member = view.FromWorld({rank});
    if (&epoch == own || epoch.broken() || member.empty()) return;
    auto stalled = epoch.stall_inspector().ExplainBusy(
        member.front() - view.local().first_rank, now);
    if (stalled && (!found || !stalled->absent)) found = std::move(stalled);
  });
  const absl::Status cause = last_errors_.Of(rank);
  if (found || cause.ok()) return found;
  const absl::string_view message = cause.message();
  return StallReport::StalledRank{
      rank, true,
      absl::StrCat("it had been told: ", message.substr(0, message.find('\n'))),
      true, RanksAtFault(cause)};
}

StallInspector::Elsewhere GroupTable::Outside(uint64_t key) const {
  return [this, key](int rank, absl::Time now) {
    return FindStallOutside(key, rank, now);
  };
}

void GroupTable::LoseWorker(int worker_id, absl::string_view why,
                            absl::Time now) {
  const GroupView& world = world_.view();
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

void GroupTable::LoseLink(int worker_id, absl::string_view why,
                          absl::Time now) {
  const int worker = world_.view().FindWorker(worker_id);
  if (worker < 0 || world_.has_exited(worker)) return;
  lost_links_.try_emplace(worker_id, why);
  world_.LoseLink(worker_id, why, now);
  for (auto& entry : subgroups_)
    entry.second.epoch->LoseLink(worker_id, why, now);
}

void GroupTable::Fail(const absl::Status& error, absl::Time now) {
  failure_.Update(error);
  world_.Fail(error, now);
  for (auto& entry : subgroups_) entry.second.epoch->Fail(error, now);
}

bool GroupTable::Advance(absl::Time now) {
  bool progressed = world_.Advance(now);
  for (auto& entry : subgroups_) progressed |= entry.second.epoch->Advance(now);
  return progressed;
}

void GroupTable::Tick(absl::Time now) {
  world_.Tick(now);
  for (auto& entry : subgroups_) entry.second.epoch->Tick(now);
}

void GroupTable::ExtendTimeouts(int rank, absl::Duration by) {
  world_.ExtendTimeouts(rank, by);
  for (auto& [key, subgroup] : subgroups_) {
    const int member = subgroup.RankOf(rank);
    if (member >= 0) subgroup.epoch->ExtendTimeouts(member, by);
  }
}

bool GroupTable::AreAllBroken() const {
  bool broken = true;
  ForEach([&](const GroupState& epoch) { broken &= epoch.broken(); });
  return broken;
}

void GroupTable::ForEach(
    absl::FunctionRef<void(const GroupState&)> visit) const {
  visit(world_);
  for (const auto& entry : subgroups_) visit(*entry.second.epoch);
}

bool GroupTable::in_call() const {
  return world_.in_call() || std::any_of(subgroups_.begin(), subgroups_.end(),
                                         [](const auto& entry) {
                                           return entry.second.epoch->in_call();
                                         });
}

absl::Status GroupTable::CheckAvailable(int count) const {
  const std::map<int, Departure>& departures = family_.departures;
  const bool orderly =
      std::all_of(departures.begin(), departures.end(),
                  [](const auto& entry) { return entry.second.orderly; });
  const bool enough =
      std::cmp_less_equal(count + departures.size(), world_.view().size());
  return orderly && enough && lost_workers_.empty() && failure_.ok()
             ? absl::OkStatus()
             : world_.error();
}

}  // namespace muster::collectives
