#include "cluster/resolver/job_resolver.h"

#include <algorithm>
#include <iterator>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "cluster/resolver/absences.h"
#include "collectives/base/errors.h"

namespace muster::cluster {
namespace {

bool IsMember(const Candidate& candidate) { return candidate.rank >= 0; }

template <typename Predicate>
Candidates Those(const Candidates& candidates, Predicate is_wanted) {
  Candidates wanted;
  std::ranges::copy_if(candidates, std::back_inserter(wanted), is_wanted);
  return wanted;
}

// Those that are content with an epoch of just them. One from outside that is
// not waits on, and holds up nobody. But if a member is not, there are none.
Candidates Content(Candidates waiting,
                   absl::FunctionRef<int(const Candidate&)> least_for) {
  for (;;) {
    const Candidates content = Those(waiting, [&](const Candidate& each) {
      return least_for(each) <= std::ssize(waiting);
    });
    if (content.size() == waiting.size()) return waiting;
    if (std::ranges::count_if(content, IsMember) !=
        std::ranges::count_if(waiting, IsMember))
      return {};
    waiting = content;
  }
}

}  // namespace

void JobResolver::Recall(std::shared_ptr<const View> view) {
  Adopt(std::move(view));
  is_recalled_ = is_stored_ = true;
}

void JobResolver::OnStored(const std::shared_ptr<const View>& view) {
  if (view != proposed_) return;
  caught_up_ = true;
  Adopt(view);
}

void JobResolver::OnConnected(int worker, std::shared_ptr<const View> view) {
  // Its epochs are not to be counted twice.
  if (view && !newest_ && ended_) Recall(std::exchange(ended_, nullptr));
  if (view && (!newest_ || std::pair(view->run, view->epoch) >
                               std::pair(newest_->run, newest_->epoch))) {
    is_stored_ = false;  // If there is an etcd, it has lost some.
    needs_storing_ = true;
    return Adopt(std::move(view));
  }
  if (view && is_recalled_) AnnounceNewest();
  if (newest_ && !is_recalled_ && newest_->Supersedes(view.get()))
    host_.Announce(worker, newest_);
}

bool JobResolver::Decide(absl::Time now) {
  Candidates live = Survey();
  if (is_recalled_) JudgeRecalled(live);
  if (needs_storing_ && HasHeardAll()) {
    needs_storing_ = false;
    host_.StoreFirst(newest_);
  }
  bool is_running = IsRunning(live);
  waits_ = std::ranges::any_of(live, &Candidate::waiting);
  if (!waits_ || !is_running) quorum_since_.reset();
  if (!waits_ || is_running) crowded_since_.reset();
  if (waits_ && !proposed_ && census_.store_fault.empty()) {
    is_running ? Reform(live, now) : Start(live);
    live = Survey();
    is_running = IsRunning(live);
  }
  JoinStatus status = MakeStatus(live, is_running);
  return std::exchange(status_, status) != status;
}

// The job's replicas, but for those that are out.
Candidates JobResolver::Survey() {
  const int devices = census_.CountDevices();
  Candidates live;
  absl::flat_hash_map<Place, Note> notes;
  std::erase_if(workers_, [this](int worker) {
    return census_.workers[worker].connected;
  });
  for (const Census::Worker& worker : census_.workers) {
    for (const Report::Replica& replica : worker.replicas) {
      if (replica.job != name()) continue;
      const Member& member = replica.member;
      workers_.insert(member.worker);
      Candidate candidate = {&replica, replica.terms, -1, replica.waiting};
      if (replica.terms.are_launchers && replica.terms.size >= devices)
        candidate.terms = {};
      if (const auto rank = ranks_.find(PlaceOf(member));
          rank != ranks_.end() &&
          newest_->members[rank->second].SameReplicaAs(member)) {
        candidate.rank = rank->second;
        // The view may have answered the request while the report was on its
        // way.
        candidate.waiting &=
            newest_->members[rank->second].ticket != member.ticket;
      }
      if (!(notes[PlaceOf(member)] = Update(candidate)).is_out)
        live.push_back(candidate);
    }
  }
  notes_ = std::move(notes);
  return live;
}

JobResolver::Note JobResolver::Update(const Candidate& candidate) {
  const Member& member = candidate.member();
  Note fresh = {member, census_.clock.awake()};
  const auto known = notes_.find(PlaceOf(member));
  if (known == notes_.end() || !known->second.member.SameReplicaAs(member))
    return fresh;
  const Note& note = known->second;
  if (note.member.ticket == member.ticket) return note;
  fresh.is_out = !note.eviction.ok();
  if (fresh.is_out)
    host_.Announce(member.worker, Rejection{member, note.eviction});
  return fresh;
}

void JobResolver::JudgeRecalled(const Candidates& live) {
  if (std::ranges::any_of(live, IsMember)) return AnnounceNewest();
  const auto is_here = [this](const Member& member) {
    return census_.workers[member.worker].connected;
  };
  if (!std::ranges::all_of(newest_->members, is_here)) return;
  // None of its workers knows of it, so its run is over.
  is_recalled_ = is_stored_ = false;
  ended_ = std::exchange(newest_, nullptr);
  ranks_.clear();
}

bool JobResolver::IsRunning(const Candidates& live) const {
  if (newest_ == nullptr) return false;
  return (name().empty() && !is_recalled_) ||
         std::ranges::any_of(live, IsMember) ||
         std::ranges::any_of(newest_->members, [this](const Member& member) {
           return workers_.contains(member.worker) &&
                  !census_.workers[member.worker].connected &&
                  !census_.IsLost(member.worker);
         });
}

void JobResolver::Reject(const Candidates& candidates,
                         const absl::Status& error) {
  for (const Candidate& each : candidates) {
    notes_.at(PlaceOf(each.member())).is_out = true;
    host_.Announce(each.member().worker, Rejection{each.member(), error});
  }
}

int JobResolver::FullSize(const Terms& terms) const {
  return terms.size > 0              ? terms.size
         : census_.KnowsAllDevices() ? census_.CountDevices()
                                     : 2 * kMaxJobSize;
}

int JobResolver::LeastFor(const Candidate& candidate, const Terms& terms,
                          int full_size) {
  if (candidate.terms.min_size > 0) return candidate.terms.min_size;
  return candidate.terms.size == 0 && terms.min_size > 0 ? terms.min_size
                                                         : full_size;
}

void JobResolver::Start(const Candidates& live) {
  Candidates waiting = Those(live, &Candidate::waiting);
  absl::Status conflict = CompareSizes(waiting, census_.spec).error;
  if (conflict.ok()) conflict = CompareClaims(waiting, census_.spec).error;
  if (!conflict.ok()) return Reject(waiting, conflict);

  const Terms terms = JointTerms(waiting);
  const int full_size = FullSize(terms);
  const auto least_for = [&](const Candidate& each) {
    return std::max(LeastFor(each, terms, full_size), each.replica->min_size);
  };
  waiting.resize(std::min<size_t>(waiting.size(), full_size));
  const Candidates founders = Content(waiting, least_for);
  if (founders.empty())
    return CheckRoom(waiting,
                     least_for(std::ranges::min(waiting, {}, least_for)));
  // A worker that has yet to find a new resolver may know the job to be
  // running.
  if (!census_.AllHaveReported() &&
      census_.clock.awake() <= census_.spec.heartbeat_timeout)
    return;
  Grant(founders, terms, name().empty() ? 0 : host_.NextRun());
}

void JobResolver::CheckRoom(const Candidates& waiting, int least) {
  if (name().empty() || !census_.KnowsAllDevices()) return;
  const int devices = census_.CountDevices();
  int room = devices;
  for (const Census::Worker& worker : census_.workers) {
    for (const Report::Replica& replica : worker.replicas)
      room -= replica.job != name();
  }
  if (room >= least) return crowded_since_.reset();
  if (!crowded_since_) crowded_since_ = census_.clock.awake();
  if (devices >= least &&
      (census_.clock.awake() - *crowded_since_ < kLeavingGrace ||
       !host_.MayTurnAway()))
    return;
  const std::string headline =
      absl::StrCat("There is no room for ", DescribeJob(name()), ": it needs ",
                   least, " devices, and the cluster has ", devices);
  Reject(waiting, devices < least ? absl::ResourceExhaustedError(headline + ".")
                                  : absl::AlreadyExistsError(absl::StrCat(
                                        headline, ", of which other jobs hold ",
                                        devices - room, ".",
                                        census_.DescribeOthers(name()))));
}

void JobResolver::Reform(const Candidates& live, absl::Time now) {
  const Terms terms = {newest_->size, newest_->min_size};
  const std::map<int, int> evictions = Evictions(live);
  const Candidates staying = Those(live, [&](const Candidate& each) {
    return !evictions.contains(each.rank);
  });
  const Candidates members = Those(staying, IsMember);
  Candidates newcomers =
      Admissible(members, Those(staying, [](const Candidate& each) {
                   return each.waiting && !IsMember(each);
                 }));
  if (terms.size > 0)
    newcomers.resize(std::min(newcomers.size(), terms.size - members.size()));

  Candidates waiting;
  std::ranges::merge(
      Those(members, &Candidate::waiting), newcomers,
      std::back_inserter(waiting), {},
      [](const Candidate& each) { return PlaceOf(each.member()); },
      [](const Candidate& each) { return PlaceOf(each.member()); });
  const int full_size = FullSize(terms) - static_cast<int>(evictions.size());
  const Candidates quorum = Content(waiting, [&](const Candidate& each) {
    return each.replica->min_size > 0 ? each.replica->min_size
                                      : LeastFor(each, terms, full_size);
  });
  const bool is_everyone =
      census_.AllHaveReported() && std::ssize(quorum) == census_.CountDevices();
  if (!is_everyone && !(HasHeardAll() && std::ranges::any_of(quorum, IsMember)))
    return quorum_since_.reset();
  if (!quorum_since_) quorum_since_ = now;
  if (std::ssize(quorum) < FullSize(terms) &&
      !std::ranges::all_of(staying, &Candidate::waiting) &&
      now - *quorum_since_ < kReformGrace)
    return;
  for (const Candidate& each : live) {
    if (evictions.contains(each.rank)) Evict(each, evictions.at(each.rank));
  }
  Grant(quorum, terms, newest_->run);
}

// A newcomer never fails the members. One that is at odds with them waits, as
// they may be what is left of the last run or of its own last life.
Candidates JobResolver::Admissible(const Candidates& members,
                                   Candidates newcomers) {
  for (Conflict conflict;
       !(conflict = CompareClaims(newcomers, census_.spec)).error.ok();) {
    Reject(conflict.parties, conflict.error);
    std::erase_if(newcomers, [this](const Candidate& each) {
      return NoteOf(each).is_out;
    });
  }
  std::erase_if(newcomers, [&](const Candidate& each) {
    const absl::Status conflict = CompareWithMembers(members, each);
    if (conflict.ok()) return false;
    const absl::Duration seen = NoteOf(each).seen;
    const auto is_heard_since = [&](const Candidate& member) {
      return census_.workers[member.member().worker].heard > seen;
    };
    if (census_.clock.awake() - seen >= kLeavingGrace && !members.empty() &&
        std::ranges::all_of(members, is_heard_since))
      Reject({each}, conflict);
    return true;
  });
  return newcomers;
}

absl::Status JobResolver::CompareWithMembers(const Candidates& members,
                                             const Candidate& newcomer) const {
  const Terms& own = newcomer.terms;
  const int size = newest_->size;
  if (own.size > 0 ? own.size != size : size > 0 && own.rank >= size) {
    return collectives::Invalid(
        "Size mismatch in ", DescribeJob(name()), ": it is running with ",
        size > 0 ? absl::StrCat("the size ", size) : "no size", ".\n  ",
        Describe(newcomer.member(), census_.spec),
        own.size > 0 ? absl::StrCat(": size ", own.size)
                     : absl::StrCat(": rank ", *own.rank));
  }
  for (const Candidate& member : members) {
    const bool is_alike = (own.rank && own.rank == member.terms.rank) ||
                          (!member.member().name.empty() &&
                           member.member().name == newcomer.member().name);
    if (is_alike) return CompareClaims({member, newcomer}, census_.spec).error;
  }
  return absl::OkStatus();
}

// For each rank that is to go, one that has asked for that. Of two that exclude
// each other, the lower has its way.
std::map<int, int> JobResolver::Evictions(const Candidates& live) const {
  Candidates askers = Those(live, [](const Candidate& each) {
    return IsMember(each) && each.waiting && !each.replica->excluded.empty();
  });
  std::ranges::sort(askers, {}, &Candidate::rank);
  std::map<int, int> evictions;
  for (const Candidate& asker : askers) {
    if (evictions.contains(asker.rank) ||
        asker.replica->epoch != newest_->epoch)
      continue;
    for (const int rank : asker.replica->excluded) {
      if (rank >= 0 && rank < std::ssize(newest_->members) &&
          rank != asker.rank)
        evictions.try_emplace(rank, asker.rank);
    }
  }
  return evictions;
}

// Its reform fails, whether that has come by now or comes later.
void JobResolver::Evict(const Candidate& evicted, int by) {
  const absl::Status error = collectives::Fault(
      absl::StatusCode::kUnavailable,
      absl::StrCat("This replica was evicted from ", DescribeJob(name()),
                   " after epoch ", newest_->epoch, " by rank ", by, " (",
                   Describe(newest_->members[by], census_.spec),
                   "). It can ask to join again by reform."),
      {evicted.rank});
  if (evicted.waiting) return Reject({evicted}, error);
  Note& note = notes_.at(PlaceOf(evicted.member()));
  note.is_out = true;
  note.eviction = error;
}

// An earlier resolver may have granted an epoch after the newest that this one
// has heard of. If so, a worker of that newest epoch knows, or it cannot run.
// With a stored view there is none, but live workers need time to find this
// resolver, and would otherwise be left out.
bool JobResolver::HasHeardAll() {
  const absl::Duration time_to_find =
      std::min(HeartbeatInterval(census_.spec), kReformGrace) +
      absl::Milliseconds(1500);
  return caught_up_ =
             caught_up_ ||
             (is_stored_ && census_.clock.awake() > time_to_find) ||
             std::ranges::all_of(
                 newest_->members, [this](const Member& member) {
                   return census_.workers[member.worker].has_reported();
                 });
}

void JobResolver::Grant(const Candidates& members, const Terms& terms,
                        uint64_t run) {
  auto view = std::make_shared<View>(View{.group_key = host_.NextGroupKey(),
                                          .tuning = census_.spec.tuning,
                                          .job = name(),
                                          .run = run,
                                          .size = terms.size,
                                          .min_size = terms.min_size});
  // A latecomer may have seen a step commit that the group has since decided
  // against, so only those from the run's latest epoch have a say.
  std::pair<int64_t, int64_t> latest;
  for (const Candidate& each : InOrderOfRank(members)) {
    view->members.push_back(each.member());
    if (each.replica->run == run)
      latest = std::max(latest, {each.replica->epoch, each.replica->committed});
  }
  view->epoch =
      1 + (newest_ && newest_->run == run ? newest_->epoch : latest.first);
  view->committed = latest.second;
  proposed_ = view;
  needs_storing_ = false;
  if (!host_.StoreFirst(view)) OnStored(view);
}

void JobResolver::Adopt(std::shared_ptr<const View> view) {
  newest_ = std::move(view);
  proposed_.reset();
  ranks_.clear();
  for (const Member& member : newest_->members) {
    ranks_.try_emplace(PlaceOf(member), static_cast<int>(ranks_.size()));
    // Also one whose replica has gone while the view was being stored.
    if (const Census::Worker& worker = census_.workers[member.worker];
        worker.connected || !worker.has_reported())
      workers_.insert(member.worker);
  }
  quorum_since_.reset();
  pending_groups_ = {};
  AnnounceNewest();
}

void JobResolver::AnnounceNewest() {
  is_recalled_ = false;
  for (int worker = 0; worker < std::ssize(census_.workers); ++worker) {
    if (census_.workers[worker].connected &&
        (name().empty() || workers_.contains(worker)))
      host_.Announce(worker, newest_);
  }
}

JoinStatus JobResolver::MakeStatus(const Candidates& live, bool is_running) {
  JoinStatus status = {.job = name()};
  std::vector<PendingGroups::Requester> requesters;
  for (const Candidate& each : live) {
    status.joiners += each.waiting && !IsMember(each);
    if (!IsMember(each) || each.replica->epoch != newest_->epoch) continue;
    for (const JoinRequest& join_request : each.replica->join_requests)
      requesters.push_back({each.rank, join_request});
  }
  std::ranges::stable_sort(requesters, {}, &PendingGroups::Requester::rank);
  status.pending_groups = pending_groups_.Update(requesters);
  if (!status.pending_groups.empty()) status.group_key = newest_->group_key;

  const Terms terms =
      is_running ? Terms{newest_->size, newest_->min_size} : JointTerms(live);
  // A reform would let in no more than that.
  if (is_running && terms.size > 0)
    status.joiners = std::min<int>(
        status.joiners, terms.size - std::ranges::count_if(live, IsMember));
  if (std::ranges::any_of(live, &Candidate::waiting))
    DescribeAbsences(census_, terms, is_running ? newest_.get() : nullptr, live,
                     status);
  if (proposed_) {
    absl::StrAppend(&status.missing, "\n  ", census_.spec.DescribeEtcd(),
                    " has yet to store the next epoch");
  }
  return status;
}

}  // namespace muster::cluster
