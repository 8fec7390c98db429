#include "server/worker/job.h"

#include <algorithm>
#include <set>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "cluster/resolver/job_resolver.h"
#include "collectives/base/errors.h"
#include "collectives/base/text.h"

namespace muster::server {
namespace {

using collectives::Frame;
using collectives::StallQuery;
using collectives::WorkerId;

constexpr absl::string_view kWorld = "world";
constexpr absl::string_view kLinksClosed = "has died or closed its connection";
// How long other workers have to say why links have closed. The replicas are
// owed an error within a second.
constexpr absl::Duration kDoubt = absl::Milliseconds(400);

absl::Status MovedOn(const collectives::GroupView& world, int64_t epoch) {
  return absl::UnavailableError(absl::StrCat(
      "Group \"", world.name, "\" has moved on to epoch ", epoch,
      " without this replica, which can join it again by reform."));
}

// An error of the world's last epoch, whose subgroups and their ranks are gone.
absl::Status InGroup(uint64_t group, const absl::Status& error) {
  return group == 0 ? error : absl::Status(error.code(), error.message());
}

}  // namespace

Job::Job(std::string name, const NodeContext& node)
    : name_(std::move(name)),
      id_(cluster::JobIdOf(name_)),
      node_(node),
      membership_(node.self, node.devices, node.resolver, node.network),
      attendance_(node.self, node.clock, node.peers),
      context_{*this, recorder_, node.pool, *this, node.self.make_nccl_engine} {
}

void Job::DropFramesOfLostWorkers() {
  for (const auto& [worker, incarnation] : attendance_.workers()) {
    if (worker != node_.self.index && !attendance_.awaited(worker) &&
        !node_.peers.connected(worker))
      node_.network.DropWaiting(worker, id_);
  }
}

void Job::Submit(int device, collectives::Submission submission,
                 absl::Time now) {
  if (!ErrorOf(device).ok()) {
    return submission.TurnAway(InGroup(submission.group, ErrorOf(device)));
  }
  groups_->Submit(RankOf(device), std::move(submission), now);
}

void Job::Cancel(int device, const collectives::CallBuffers& buffers,
                 absl::Time now) {
  if (!ErrorOf(device).ok()) return;
  groups_->Cancel(RankOf(device), buffers, now);
  rendezvous_->Cancel(buffers, now);
}

void Job::Abort(int device, uint64_t group, absl::string_view reason,
                absl::Time now) {
  if (const auto member = FindMember(device, group))
    member->group.Abort(member->rank, reason, now);
}

std::optional<collectives::GroupTable::Member> Job::FindMember(int device,
                                                               uint64_t group) {
  if (!ErrorOf(device).ok()) return std::nullopt;
  return groups_->FindMember(RankOf(device), group);
}

void Job::Open(int device, SubgroupRequest request, absl::Time now) {
  if (!ErrorOf(device).ok()) {
    return request.buffers->Fail(InGroup(request.spec.parent, ErrorOf(device)));
  }
  rendezvous_->Ask(device, RankOf(device), std::move(request), now);
}

void Job::Close(int device, uint64_t group, absl::string_view how,
                absl::Time now) {
  if (group != 0 && ErrorOf(device).ok())
    groups_->Leave(RankOf(device), group, how, now);
}

void Job::Reform(int device, const ReformRequest& request, absl::Time now) {
  Leave(device, collectives::kCalledReform, now);
  node_.renew_links();
  membership_.Reform(device, request, groups_ ? world().commits() : 0, now);
}

void Job::ReviewRepeats(absl::Time now) {
  for (const int device : membership_.devices()) {
    const Replica& replica = membership_.replica(device);
    if (!replica.repeats || replica.state.waiting) continue;
    const absl::Duration waited = now - replica.asked;
    if (!replica.rank.ok() || !world().error().ok()) {
      Reform(device, {replica.state.min_size, replica.timeout - waited}, now);
    } else if (!world().calls().empty() ||
               waited >= std::min(cluster::kReformGrace, replica.timeout / 2)) {
      membership_.Confirm(device,
                          world().view().InlineLimit(world().view().self));
    }
  }
}

void Job::ExtendTimeouts(int device, absl::Duration by) {
  membership_.ExtendTimeout(device, by);
  if (!ErrorOf(device).ok()) return;
  groups_->ExtendTimeouts(RankOf(device), by);
  rendezvous_->ExtendTimeouts(device, by);
}

void Job::Leave(int device, absl::string_view how, absl::Time now) {
  if (!ErrorOf(device).ok()) return;
  groups_->Leave(RankOf(device), 0, how, now);
  rendezvous_->Fail(device, world().error(), now);
}

bool Job::Includes(int worker) const {
  return groups_ && world().view().FindWorker(WorkerId{worker}) >= 0;
}

bool Job::Needs(int worker) const {
  return Includes(worker) && !groups_->AreAllBroken() &&
         std::ranges::any_of(membership_.devices(), [this](int device) {
           return ErrorOf(device).ok();
         });
}

void Job::OnLinksDown(int worker, absl::Time now) {
  attendance_.Excuse(worker);
  if (!Includes(worker) || !node_.freeze.IsJustOver(now) ||
      !node_.freeze.unanswered.contains(worker)) {
    return Lose(worker, kLinksClosed, now);
  }
  if (in_doubt_.empty()) doubt_ends_ = now + kDoubt;
  in_doubt_.push_back(worker);
}

// A worker that has given this one up answers no stall query.
void Job::AskUnanswered() {
  for (const int worker : node_.freeze.unanswered) {
    if (Includes(worker)) Send(worker, StallQuery{StallQuery::kProbe});
  }
}

// A worker that is still there has said by now whom it blames. Without such
// word, it depends on whether this one was silent for long enough.
void Job::JudgeClosedLinks(absl::Time now) {
  std::vector<int> closed = std::exchange(in_doubt_, {});
  if (closed.empty()) return;
  std::set<int> blamed;
  const collectives::GroupView& view = world().view();
  for (const int rank : RanksAtFault(world().breakage())) {
    if (rank >= 0 && rank < view.size())
      blamed.insert(ToInt(view.workers[view.members[rank].worker].id));
  }
  for (const int worker : blamed) {
    if (std::erase(closed, worker) > 0) Lose(worker, kLinksClosed, now);
  }
  std::erase_if(closed, [&](int worker) {
    const int place = view.FindWorker(WorkerId{worker});
    return place < 0 || world().departures().AllOn(place);
  });
  if (blamed.contains(node_.self.index) ||
      (!closed.empty() && node_.freeze.was_too_long)) {
    Lose(node_.self.index,
         absl::StrCat("was frozen for ",
                      collectives::FormatSeconds(node_.freeze.length)),
         now);
  }
  for (const int worker : closed) Lose(worker, kLinksClosed, now);
}

void Job::Lose(int worker, absl::string_view why, absl::Time now) {
  attendance_.Excuse(worker);
  if (groups_) groups_->LoseWorker(WorkerId{worker}, why, now);
}

void Job::LoseIfStalled(int worker, absl::Time now) {
  if (groups_ && node_.peers.stalled(worker))
    groups_->LoseLink(WorkerId{worker}, node_.peers.DescribeStall(worker), now);
}

bool Job::IsEarly(const Frame& frame) const {
  const auto& view = membership_.view();
  return view ? RunAndEpoch(frame) > RunAndEpoch(*view) : frame.epoch > 0;
}

bool Job::OnFrame(int worker, uint64_t incarnation, Frame frame,
                  absl::Time now) {
  attendance_.OnFrame(worker, frame.group_key);
  if (!IsEarly(frame)) {
    Deliver(worker, incarnation, std::move(frame), now);
    return true;
  }
  JudgeClosedLinks(now);
  if (groups_) groups_->Fail(MovedOn(world().view(), frame.epoch), now);
  return early_.Hold({worker, incarnation, std::move(frame)});
}

void Job::Deliver(int worker, uint64_t incarnation, Frame frame,
                  absl::Time now) {
  if (const auto* answer = std::get_if<collectives::StallReport>(&frame.body);
      answer != nullptr && answer->id == StallQuery::kProbe) {
    node_.freeze.unanswered.erase(worker);
    node_.freeze.unproven.erase(worker);
  }
  // Frames have been lost with its links, so all that counts is a Break.
  if (std::ranges::count(in_doubt_, worker) > 0 &&
      !std::holds_alternative<collectives::Break>(frame.body)) {
    return;
  }
  if (groups_ && RunAndEpoch(frame) == RunAndEpoch(*membership_.view()) &&
      attendance_.IsInView(worker, incarnation)) {
    groups_->Receive(WorkerId{worker}, frame.group_key, std::move(frame.body),
                     now);
  }
}

void Job::EndEpoch(int64_t next, absl::Time now) {
  if (groups_) {
    JudgeClosedLinks(now);
    groups_->Fail(MovedOn(world().view(), next), now);
    rendezvous_->Fail(std::nullopt, world().error(), now);
    membership_.Dismiss(world().error(), world().commits());
    Stop();
  }
  for (const auto& [worker, incarnation] : attendance_.workers()) {
    if (worker != node_.self.index) node_.network.DropWaiting(worker, id_);
  }
}

void Job::OnView(std::shared_ptr<const cluster::View> view, absl::Time now) {
  EndEpoch(view->epoch, now);
  attendance_.OnView(*view);
  int64_t inline_bytes = 0;
  if (attendance_.IsInView(node_.self.index, node_.self.incarnation)) {
    groups_.emplace(ViewOf(*view), context_);
    rendezvous_.emplace(*groups_, membership_);
    std::erase_if(node_.freeze.unproven,
                  [this](int worker) { return Includes(worker); });
    inline_bytes = world().view().InlineLimit(world().view().self);
    Log(absl::StrCat("Epoch ", view->epoch, " of group \"", world().view().name,
                     "\" has begun, with a size of ", view->members.size(),
                     "."));
  }
  for (const int rank : membership_.Admit(std::move(view), inline_bytes)) {
    if (groups_)
      groups_->Leave(collectives::WorldRank{rank}, 0, collectives::kLeft, now);
  }
  if (node_.freeze.IsJustOver(now)) AskUnanswered();

  for (EarlyFrames::Entry& early : early_.TakeAll()) {
    if (IsEarly(early.frame)) {
      early_.Hold(std::move(early));
    } else {
      Deliver(early.worker, early.incarnation, std::move(early.frame), now);
    }
  }
}

void Job::OnJoinStatus(cluster::JoinStatus join_status, absl::Time now) {
  membership_.OnJoinStatus(std::move(join_status), now);
  if (rendezvous_) rendezvous_->Review(now);
}

std::string Job::NameOfWorld() const {
  for (const int device : membership_.devices()) {
    const std::string& label = membership_.replica(device).request.label;
    if (!label.empty()) return label;
  }
  return std::string(kWorld);
}

collectives::GroupView Job::ViewOf(const cluster::View& view) const {
  collectives::GroupView world{.name = NameOfWorld(),
                               .key = view.group_key,
                               .epoch = view.epoch,
                               .segment_bytes = view.tuning.segment_bytes,
                               .inline_bytes = view.tuning.inline_bytes,
                               .fan_out = view.tuning.fan_out,
                               .shared_cores = node_.self.shared_cores};
  for (const cluster::Member& member : view.members) {
    collectives::GroupView::Member entry{
        .label = cluster::Describe(member, node_.self.spec),
        .world_rank = collectives::WorldRank{world.size()}};
    if (member.gpu) {
      entry.gpu = member.gpu->index;
      entry.gpu_identity = member.gpu->identity;
      entry.nccl_version = member.gpu->nccl_version;
    }
    world.Add(WorkerId{member.worker},
              node_.self.spec.workers[member.worker].task.ToString(),
              std::move(entry));
  }
  world.self = world.FindWorker(WorkerId{node_.self.index});
  return world;
}

void Job::Tick(absl::Time now) {
  if (now >= doubt_ends_) JudgeClosedLinks(now);
  membership_.Tick(now);
  ReviewRepeats(now);
  if (!groups_) return;
  groups_->Tick(now);
  rendezvous_->Review(now);
}

void Job::SendHeartbeat(int worker) {
  if (groups_ && world().broken()) {
    Send(worker, collectives::Break{world().breakage()});
  } else {
    Send(worker, collectives::Heartbeat{});
  }
}

void Job::Stop() {
  in_doubt_.clear();
  rendezvous_.reset();
  groups_.reset();
}

void Job::Send(int worker, Frame::Body body) {
  const auto& view = membership_.view();
  Send(WorkerId{worker},
       {view ? view->group_key : 0, view ? view->epoch : 0, std::move(body)});
}

void Job::Send(WorkerId worker, Frame frame) {
  frame.job = id_;
  if (membership_.view()) frame.run = membership_.view()->run;
  node_.network.Send(worker, std::move(frame));
}

void Job::Log(absl::string_view message) {
  node_.network.Log(name_.empty()
                        ? std::string(message)
                        : absl::StrCat("Job \"", name_, "\": ", message));
}

void Job::Ask(collectives::WorldRank rank, absl::Time now) {
  node_.stacks.AskDevice(membership_.view()->members[ToInt(rank)].device, now);
}

std::optional<collectives::Stack> Job::Find(collectives::WorldRank rank,
                                            absl::Time asked,
                                            absl::Time now) const {
  return node_.stacks.FindDevice(
      membership_.view()->members[ToInt(rank)].device, asked, now);
}

}  // namespace muster::server
