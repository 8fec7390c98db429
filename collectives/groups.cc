#include "collectives/groups.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "collectives/fault.h"
#include "collectives/limits.h"

namespace muster::collectives {
namespace {

// The same on every machine, which Abseil's hashes are not.
uint64_t Mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15U + 1;
  return hash ^ (hash >> 29);
}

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

bool IsCreation(const Frame::Body& body) {
  const auto* row = std::get_if<Row>(&body);
  return row != nullptr && !row->descriptors.empty() &&
         *row->descriptors.front() == CreationOf({}).descriptor;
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
      world_(std::move(world), outbox, journal, team, gpus),
      made_(world_.roster().local().ranks) {}

absl::StatusOr<Groups::Family*> Groups::FindParent(
    int rank, uint64_t key, const std::vector<int>& ranks) {
  const auto found = subgroups_.find(key);
  if (key != 0 && found == subgroups_.end()) return Ended();
  Family& family = key == 0 ? family_ : found->second.family;
  if (family.departures.contains(rank)) return Ended();
  const auto is_member = [&](int member) {
    return key == 0 ? member >= 0 && member < world_.roster().size()
                    : found->second.RankOf(member) >= 0;
  };
  if (std::binary_search(ranks.begin(), ranks.end(), rank) &&
      std::all_of(ranks.begin(), ranks.end(), is_member) &&
      std::adjacent_find(ranks.begin(), ranks.end()) == ranks.end()) {
    return &family;
  }
  return Fault(absl::StatusCode::kInvalidArgument,
               absl::StrCat("A subgroup's ranks must be different ranks of the "
                            "group, and include the caller's own, ",
                            rank, "."),
               {rank});
}

absl::StatusOr<Opening> Groups::Open(int rank, uint64_t parent,
                                     std::vector<int> ranks,
                                     absl::string_view name, absl::Time now) {
  const Roster& world = world_.roster();
  std::sort(ranks.begin(), ranks.end());
  const absl::StatusOr<Family*> family = FindParent(rank, parent, ranks);
  if (!family.ok()) return family.status();
  uint64_t kind = Mix(parent == 0 ? world.key : parent, ranks.size());
  for (const int member : ranks) kind = Mix(kind, member);
  for (const char letter : name) kind = Mix(kind, static_cast<uint8_t>(letter));
  auto& made = made_[rank - world.local().first_rank];
  const auto before = made.find(kind);
  const uint64_t key = Mix(kind, before == made.end() ? 0 : before->second) | 1;

  const auto existing = subgroups_.find(key);
  const bool counts = before != made.end() || made.size() < kMaxSubgroupKinds;
  if (counts) ++made[kind];
  if (name.size() > kMaxNameBytes || !counts ||
      (existing == subgroups_.end() && subgroups_.size() >= kMaxSubgroups)) {
    return Refuse(rank, key, ranks);
  }
  const Subgroup& subgroup =
      existing != subgroups_.end()
          ? existing->second
          : Create(key, **family, std::move(ranks), name, now);
  const Roster& roster = subgroup.epoch->roster();
  return Opening{key, subgroup.RankOf(rank), subgroup.ranks,
                 roster.InlineLimit(roster.self)};
}

// The other members hear of it as of a subgroup that broke at its making.
absl::Status Groups::Refuse(int rank, uint64_t key,
                            const std::vector<int>& ranks) {
  const Roster& world = world_.roster();
  absl::Status error = Fault(
      absl::StatusCode::kResourceExhausted,
      absl::StrCat("Limit exceeded by ", world.Describe({rank}),
                   ": a worker may have ", kMaxSubgroups,
                   " subgroups open, a replica may make ", kMaxSubgroupKinds,
                   " different ones in an epoch, and a name may have ",
                   kMaxNameBytes, " bytes."),
      {rank});
  std::set<int> workers;
  for (const int member : ranks) workers.insert(world.members[member].worker);
  workers.erase(world.self);
  for (const int worker : workers) {
    outbox_.Send(world.workers[worker].id, {key, world.epoch, Break{error}});
  }
  return error;
}

Groups::Subgroup& Groups::Create(uint64_t key, Family& parent,
                                 std::vector<int> ranks, absl::string_view name,
                                 absl::Time now) {
  const Roster& world = world_.roster();
  Roster roster{.group = name.empty() ? absl::StrCat(FormatRanks(ranks), " of ",
                                                     world.group)
                                      : Printable(name, kMaxNameBytes),
                .key = key,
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
  const int present = roster.local().ranks;
  Subgroup& subgroup =
      subgroups_[key] = {std::make_unique<Epoch>(std::move(roster), outbox_,
                                                 journal_, team_, gpus_),
                         std::move(ranks), present, &parent};
  parent.children.insert(key);

  Epoch& epoch = *subgroup.epoch;
  for (EarlyFrame& early : early_) {
    if (early.key == key)
      epoch.Receive(early.worker_id, std::move(early.body), now);
  }
  std::erase_if(early_,
                [key](const EarlyFrame& early) { return early.key == key; });
  for (const auto& [rank, departure] : parent.departures) {
    TellOfDeparture(key, departure, now);
  }
  for (const auto& [id, why] : lost_workers_) epoch.LoseWorker(id, why, now);
  if (!failure_.ok()) epoch.Fail(failure_, now);
  return subgroup;
}

// Peers hear of the subgroups first, and then by the parent's departure of
// those that were never made here.
bool Groups::Spread(Family& family, const Departure& departure,
                    absl::Time now) {
  if (!family.departures.try_emplace(departure.rank, departure).second) {
    return false;
  }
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
        Departure{rank, departure.deed, departure.orderly}, now);
  }
  subgroup.epoch->Leave(rank, departure.deed, now);
  if (--subgroup.present > 0) return;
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
  const auto found = subgroups_.find(key);
  if (found == subgroups_.end()) {
    return ReceiveUnknown(worker_id, key, std::move(body));
  }
  Subgroup& subgroup = found->second;
  if (const auto* departure =
          DepartureIn(body, subgroup.epoch->roster(), worker_id)) {
    Spread(
        subgroup.family,
        {subgroup.ranks[departure->rank], departure->deed, departure->orderly},
        now);
  }
  subgroup.epoch->Receive(worker_id, std::move(body), now);
}

// Until a subgroup's members have all met, a peer can only have asked to meet
// or given up. All else is for one that has ended here.
void Groups::ReceiveUnknown(int worker_id, uint64_t key, Frame::Body body) {
  if (const auto* inquiry = std::get_if<Inquiry>(&body)) {
    outbox_.Send(worker_id,
                 {key, world_.roster().epoch,
                  Testimony{.id = inquiry->id, .no_such_group = true}});
  } else if (IsCreation(body) || std::holds_alternative<Break>(body)) {
    // A Break may be for a subgroup that never will be made here.
    if (early_.size() == size_t{16} * kMaxSubgroups) early_.pop_front();
    early_.push_back({worker_id, key, std::move(body)});
  }
}

void Groups::LoseWorker(int worker_id, absl::string_view why, absl::Time now) {
  const Roster& world = world_.roster();
  const int worker = world.FindWorker(worker_id);
  if (worker < 0 || world_.has_exited(worker)) return;
  lost_workers_.try_emplace(worker_id, why);
  world_.LoseWorker(worker_id, why, now);
  for (auto& entry : subgroups_)
    entry.second.epoch->LoseWorker(worker_id, why, now);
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
