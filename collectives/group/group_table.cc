#include "collectives/group/group_table.h"

#include <algorithm>
#include <iterator>
#include <variant>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"

namespace muster::collectives {
namespace {

absl::Status Ended() {
  return absl::UnavailableError(
      "The subgroup has ended: it or its parent was closed, or has reformed.");
}

// A departure keeps its order among the calls of other groups, as a Break does
// not.
absl::Status BreakageIn(const Frame::Body& body) {
  if (const auto* broke = std::get_if<Break>(&body)) return broke->error;
  const auto* departure = std::get_if<Departure>(&body);
  return departure != nullptr && departure->broken ? departure->error
                                                   : absl::OkStatus();
}

template <typename... Parts>
absl::Status PastLimit(const Parts&... parts) {
  return absl::ResourceExhaustedError(absl::StrCat(parts...));
}

}  // namespace

GroupTable::GroupTable(GroupView world, const GroupContext& context)
    : context_(context), attempts_(world.local().size()) {
  Add(0, std::move(world));
}

GroupTable::Group& GroupTable::Add(uint64_t key, GroupView view) {
  Group& group = groups_[key];
  active_.insert(key);
  group.state =
      std::make_unique<GroupState>(std::move(view), context_, last_errors_);
  if (key == 0) reporter_.emplace(world(), context_, last_errors_);
  group.inspector.emplace(world(), *group.state, *reporter_, context_.outbox);
  return group;
}

GroupState* GroupTable::Find(uint64_t key) const {
  const auto found = groups_.find(key);
  return found == groups_.end() ? nullptr : found->second.state.get();
}

std::optional<absl::Status> GroupTable::LookUp(uint64_t key) const {
  if (const GroupState* group = Find(key)) return group->error();
  const bool begun =
      std::any_of(early_.begin(), early_.end(),
                  [key](const EarlyFrame& early) { return early.key == key; });
  return begun ? std::optional(absl::OkStatus()) : std::nullopt;
}

std::optional<GroupTable::Answer> GroupTable::Open(WorldRank rank,
                                                   const SubgroupSpec& spec,
                                                   bool may_wait,
                                                   absl::Time now) {
  const auto found = groups_.find(spec.parent);
  if (found == groups_.end() ||
      (spec.parent == 0 ? world().departures().Find(ToInt(rank)) != nullptr
                        : !found->second.present.contains(rank))) {
    return Answer{Ended()};
  }
  const GroupState& parent = *found->second.state;
  std::vector<int> ranks = spec.ranks;
  absl::Status refusal = spec.refusal;
  refusal.Update(RepairRanks(parent.view(), rank, spec.keeps_order, ranks));
  Attempts::Request request{
      .local = world().view().LocalOf(ToInt(rank)),
      .kind = Attempts::KindOf(parent.view().key, ranks, spec.name),
      .parent_calls = parent.entered(parent.view().FromWorld(rank)),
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

  GroupView view = ViewOfSubgroup(world().view(), parent.view(), ranks,
                                  spec.label.empty() ? spec.name : spec.label);
  view.key = turn->key;
  if (turn->failure.ok() && !groups_.contains(turn->key) &&
      groups_.size() > kMaxSubgroups) {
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
  return Answer{Enter(rank, found->second, std::move(view), now)};
}

absl::Status GroupTable::Tell(WorldRank rank, uint64_t parent,
                              const absl::Status& error, absl::Time now) {
  const bool lost = absl::IsUnavailable(error);
  if (lost || absl::IsDeadlineExceeded(error) || absl::IsCancelled(error)) {
    last_errors_.Note(
        rank, CauseOf(world().view(), error),
        lost ? LastErrors::Kind::kLoss : LastErrors::Kind::kGivenUp,
        /*asynchronous=*/false, now);
  }
  const GroupState* group = Find(parent);
  return Fault(error.code(), error.message(),
               group != nullptr
                   ? group->view().MembersAmong(RanksAtFault(error))
                   : std::vector<int>());
}

void GroupTable::Refuse(const GroupView& view, const Refusal& refusal,
                        absl::Time now) {
  OnRefusal(view.key, refusal, now);
  for (int worker = 0; worker < view.num_workers(); ++worker) {
    if (worker != view.self) context_.outbox.SendInGroup(view, worker, refusal);
  }
}

void GroupTable::OnRefusal(uint64_t key, const Refusal& refusal,
                           absl::Time now) {
  attempts_.NoteFailure(key, {refusal.error, now, refusal.parent_calls});
  DropEarlyFrames(key);
  if (GroupState* group = Find(key)) group->Fail(refusal.error, now);
}

void GroupTable::DropEarlyFrames(uint64_t key) {
  std::erase_if(early_,
                [key](const EarlyFrame& early) { return early.key == key; });
}

Opening GroupTable::Enter(WorldRank rank, Group& parent, GroupView view,
                          absl::Time now) {
  const uint64_t key = view.key;
  Opening opening = {key, view.FromWorld(rank), view.WorldRanks(),
                     view.InlineLimit(view.self)};
  Group& group =
      groups_.contains(key) ? groups_.at(key) : Add(key, std::move(view));
  group.present.insert(rank);
  if (++group.opened == 1) {
    group.parent = &parent;
    parent.children.insert(key);
    CatchUp(key, now);
  }
  return opening;
}

void GroupTable::CatchUp(uint64_t key, absl::Time now) {
  GroupState& group = *Find(key);
  const GroupState& parent = *groups_.at(key).parent->state;
  for (EarlyFrame& early : early_) {
    if (early.key == key) group.Receive(early.from, std::move(early.body), now);
  }
  DropEarlyFrames(key);
  for (const Departures::Entry& left : parent.departures().oldest_first())
    Depart(key, parent.view().ToWorld(left.departure.rank), left.departure,
           now);
  for (const auto& [id, why] : lost_links_) group.LoseLink(id, why, now);
  for (const auto& [id, why] : lost_workers_) group.LoseWorker(id, why, now);
  if (!failure_.ok()) group.Fail(failure_, now);
}

void GroupTable::Leave(WorldRank rank, uint64_t key, absl::string_view how,
                       absl::Time now) {
  if (groups_.contains(key))
    Depart(key, rank, {.event = std::string(how)}, now);
}

void GroupTable::DepartFromChildren(Group& group, WorldRank rank,
                                    const Departure& departure,
                                    absl::Time now) {
  for (auto next = group.children.begin(); next != group.children.end();) {
    Depart(*next++, rank,
           {.event = departure.event,
            .orderly = departure.orderly,
            .cause = departure.cause},
           now);
  }
}

// Peers hear of the subgroups first, and then by the parent's departure of
// those that were never made here.
void GroupTable::Depart(uint64_t key, WorldRank rank, Departure departure,
                        absl::Time now) {
  Group& group = groups_.at(key);
  GroupState& state = *group.state;
  departure.rank = state.view().FromWorld(rank);
  if (departure.rank < 0 || state.departures().Find(departure.rank) != nullptr)
    return;
  DepartFromChildren(group, rank, departure, now);
  if (!state.view().IsLocal(departure.rank))
    return state.OnDeparture(departure, now);

  state.Leave(departure.rank, departure.event, now);
  group.present.erase(rank);
  if (key == 0 || !group.present.empty()) return;
  if (group.opened < state.view().local().size())
    attempts_.NoteFailure(key, {state.error(), now});
  group.parent->children.erase(key);
  groups_.erase(key);
  active_.erase(key);
}

std::optional<GroupTable::Member> GroupTable::FindMember(WorldRank rank,
                                                         uint64_t key) {
  GroupState* group = Find(key);
  const int member = group != nullptr ? group->view().FromWorld(rank) : -1;
  if (member < 0) return std::nullopt;
  return Member{*group, member};
}

void GroupTable::Submit(WorldRank rank, Submission submission, absl::Time now) {
  const std::optional<Member> member = FindMember(rank, submission.group);
  if (!member) return submission.TurnAway(Ended());
  GroupState& group = member->group;
  // A worker that has yet to make the subgroup would drop the call's frames.
  if (submission.group != 0 &&
      submission.descriptor.collective != Collective::kSubgroup &&
      !group.calls().empty() &&
      group.calls().front().AnyDescriptor(group.view()).collective ==
          Collective::kSubgroup) {
    group.Abort(member->rank, "it made a call before all members had come",
                now);
  }
  active_.insert(submission.group);
  group.Submit(member->rank, std::move(submission), now);
}

void GroupTable::Cancel(WorldRank rank, const CallBuffers& buffers,
                        absl::Time now) {
  for (auto& [key, group] : groups_) {
    const int member = group.state->view().FromWorld(rank);
    if (member >= 0) group.state->Cancel(member, buffers, now);
  }
}

void GroupTable::ExtendTimeouts(WorldRank rank, absl::Duration by) {
  for (auto& [key, group] : groups_) {
    const int member = group.state->view().FromWorld(rank);
    if (member >= 0) group.state->ExtendTimeouts(member, by);
  }
}

void GroupTable::Receive(WorkerId from, uint64_t key, Frame::Body body,
                         absl::Time now) {
  if (key == 0 && world().view().key != 0) return;
  if (const auto* query = std::get_if<StallQuery>(&body))
    return OnStallQuery(from, key, *query, now);
  if (auto* report = std::get_if<StallReport>(&body))
    return OnStallReport(from, key, std::move(*report), now);
  if (key == world().view().key) {
    key = 0;
  } else if (const auto* refusal = std::get_if<Refusal>(&body)) {
    return OnRefusal(key, *refusal, now);
  } else if (!lost_workers_.empty() && IsCreation(body)) {
    RepeatLoss(from, key);
  }
  const auto found = groups_.find(key);
  if (found == groups_.end())
    return ReceiveUnknown(from, key, std::move(body), now);

  active_.insert(key);
  GroupState& group = *found->second.state;
  const GroupView& view = group.view();
  if (const auto* departure = std::get_if<Departure>(&body);
      departure != nullptr &&
      view.IsOn(view.FindWorker(from), departure->rank)) {
    DepartFromChildren(found->second, view.ToWorld(departure->rank), *departure,
                       now);
  } else if (key == 0 && std::holds_alternative<Goodbye>(body)) {
    for (auto& entry : groups_) entry.second.state->Receive(from, body, now);
    return;
  }
  group.Receive(from, std::move(body), now);
}

// A worker that was given up may not know, if its links were down at the time.
void GroupTable::RepeatLoss(WorkerId to, uint64_t key) {
  const GroupView& view = world().view();
  for (const auto& [id, why] : lost_workers_) {
    if (id != to) continue;
    const absl::Status loss =
        view.BlameUnreachable(view.RanksOn(view.FindWorker(id)), why);
    context_.outbox.Send(
        id, {key, view.epoch,
             Break{Carrying(absl::UnavailableError(loss.message()), loss)}});
  }
}

// Until a subgroup's members have all met, a peer can only have asked to meet
// or given up. All else is for one that has ended here.
void GroupTable::ReceiveUnknown(WorkerId from, uint64_t key, Frame::Body body,
                                absl::Time now) {
  if (const absl::Status error = BreakageIn(body); !error.ok()) {
    attempts_.NoteFailure(key, {error, now});
    DropEarlyFrames(key);
  } else if (IsCreation(body) && !attempts_.HasFailed(key)) {
    if (early_.size() == size_t{16} * kMaxSubgroups) early_.pop_front();
    early_.push_back({from, key, std::move(body)});
  }
}

// A worker that has given the sender up does not answer.
void GroupTable::OnStallQuery(WorkerId from, uint64_t key,
                              const StallQuery& query, absl::Time now) {
  const GroupState* group = Find(KeyHere(key));
  if (group != nullptr && group->broken()) return;
  reporter_->Ask(from, key, query, now);
  ReportStalls(now);
}

void GroupTable::OnStallReport(WorkerId from, uint64_t key, StallReport report,
                               absl::Time now) {
  const auto found = groups_.find(KeyHere(key));
  if (found == groups_.end()) return;
  Group& group = found->second;
  const absl::Status timeout =
      group.inspector->OnReport(from, std::move(report), now);
  if (!timeout.ok()) group.state->Break(timeout, now);
}

void GroupTable::ReportStalls(absl::Time now) {
  if (reporter_->idle()) return;
  const GroupView& view = world().view();
  for (auto& [to, key, report] : reporter_->TakeAnswers(All(), now)) {
    const GroupState* group = Find(KeyHere(key));
    if (to == view.local().id) {
      OnStallReport(to, key, std::move(report), now);
    } else if (group == nullptr || !group->broken()) {
      context_.outbox.Send(to, {key, view.epoch, std::move(report)});
    }
  }
}

bool GroupTable::IsNeeded(WorkerId id) const {
  const int worker = world().view().FindWorker(id);
  return worker >= 0 && !world().departures().AllOn(worker);
}

void GroupTable::LoseWorker(WorkerId id, absl::string_view why,
                            absl::Time now) {
  if (!IsNeeded(id)) return;
  if (std::none_of(lost_workers_.begin(), lost_workers_.end(),
                   [&](const auto& lost) { return lost.first == id; })) {
    lost_workers_.emplace_back(id, why);
  }
  for (auto& [key, group] : groups_) group.state->LoseWorker(id, why, now);
}

void GroupTable::LoseLink(WorkerId id, absl::string_view why, absl::Time now) {
  if (!IsNeeded(id)) return;
  lost_links_.try_emplace(id, why);
  for (auto& [key, group] : groups_) group.state->LoseLink(id, why, now);
}

void GroupTable::Fail(const absl::Status& error, absl::Time now) {
  failure_.Update(error);
  for (auto& [key, group] : groups_) group.state->Fail(error, now);
}

bool GroupTable::Advance(absl::Time now) {
  bool progressed = false;
  for (auto key = active_.begin(); key != active_.end();) {
    GroupState& group = *Find(*key);
    progressed |= group.Advance(now);
    key = group.idle() ? active_.erase(key) : std::next(key);
  }
  return progressed;
}

void GroupTable::Tick(absl::Time now) {
  ReportStalls(now);
  for (auto& [key, group] : groups_) {
    if (const absl::Status timeout = group.inspector->Tick(now); !timeout.ok())
      group.state->Break(timeout, now);
    group.state->Tick();
  }
  ReportStalls(now);
}

std::vector<const GroupState*> GroupTable::All() const {
  std::vector<const GroupState*> all;
  all.reserve(groups_.size());
  for (const auto& [key, group] : groups_) all.push_back(group.state.get());
  return all;
}

bool GroupTable::AreAllBroken() const {
  return std::all_of(groups_.begin(), groups_.end(), [](const auto& entry) {
    return entry.second.state->broken();
  });
}

bool GroupTable::in_call() const {
  return std::ranges::any_of(
      active_, [this](uint64_t key) { return Find(key)->in_call(); });
}

absl::Status GroupTable::CheckAvailable(int count) const {
  const auto& left = world().departures().oldest_first();
  const bool orderly =
      std::all_of(left.begin(), left.end(),
                  [](const auto& entry) { return entry.departure.orderly; });
  const bool enough = count + std::ssize(left) <= world().view().size();
  return orderly && enough && lost_workers_.empty() && failure_.ok()
             ? absl::OkStatus()
             : world().error();
}

}  // namespace muster::collectives
