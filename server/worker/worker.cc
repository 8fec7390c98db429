#include "server/worker/worker.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <variant>

#include "absl/strings/str_cat.h"
#include "cluster/resolver/resolver.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"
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
// For this long after it was stopped, links may close on this worker's account.
constexpr absl::Duration kJustAwake = absl::Seconds(1);

absl::Status MovedOn(const collectives::GroupView& world, int64_t epoch) {
  return absl::UnavailableError(absl::StrCat(
      "Group \"", world.name, "\" has moved on to epoch ", epoch,
      " without this replica, which can join it again by reform."));
}

// An error of the world's last epoch, whose subgroups and their ranks are gone.
absl::Status InGroup(uint64_t group, const absl::Status& error) {
  return group == 0 ? error : absl::Status(error.code(), error.message());
}

int64_t FootprintOf(const Frame& frame) {
  int64_t bytes = sizeof(Frame) + collectives::kMaxReasonBytes;
  if (const auto* segment = std::get_if<collectives::Segment>(&frame.body)) {
    bytes += segment->bytes.size();
  } else if (const auto* row = std::get_if<collectives::Row>(&frame.body)) {
    bytes += row->inputs ? row->inputs->size() : 0;
    for (const auto& descriptor : row->descriptors) {
      bytes += collectives::FootprintOf(*descriptor);
    }
  } else if (const auto* send_request =
                 std::get_if<collectives::SendRequest>(&frame.body)) {
    bytes += collectives::FootprintOf(*send_request->descriptor) +
             (send_request->input ? send_request->input->size() : 0);
  }
  return bytes;
}

}  // namespace

Worker::Worker(Identity self, Network& network)
    : self_(std::move(self)),
      network_(network),
      clock_(std::max(cluster::HeartbeatInterval(self_.spec), 2 * kTick)),
      membership_(self_, clock_, network),
      peers_(self_, clock_),
      stacks_(membership_),
      context_{network, recorder_, pool_, stacks_, self_.make_nccl_engine},
      early_bytes_(self_.spec.workers.size()) {}

absl::StatusOr<int> Worker::Attach(const AttachRequest& request,
                                   Listener& listener, absl::Time now) {
  if (leaving_) return absl::UnavailableError("The daemon is shutting down.");
  if (!groups_ || groups_->AreAllBroken() ||
      world().departures().AllOn(world().view().self))
    RenewUnprovenLinks();
  absl::StatusOr<int> device = membership_.Attach(request, listener, now);
  if (device.ok()) stacks_.Forget(*device);
  return device;
}

void Worker::Submit(int device, collectives::Submission submission,
                    absl::Time now) {
  if (!ErrorOf(device).ok()) {
    return submission.TurnAway(InGroup(submission.group, ErrorOf(device)));
  }
  groups_->Submit(RankOf(device), std::move(submission), now);
}

void Worker::Cancel(int device, const collectives::CallBuffers& buffers,
                    absl::Time now) {
  if (!ErrorOf(device).ok()) return;
  groups_->Cancel(RankOf(device), buffers, now);
  rendezvous_->Cancel(buffers, now);
}

void Worker::Abort(int device, uint64_t group, absl::string_view reason,
                   absl::Time now) {
  if (const auto member = FindMember(device, group))
    member->group.Abort(member->rank, reason, now);
}

std::optional<collectives::GroupTable::Member> Worker::FindMember(
    int device, uint64_t group) {
  if (!ErrorOf(device).ok()) return std::nullopt;
  return groups_->FindMember(RankOf(device), group);
}

void Worker::Open(int device, SubgroupRequest request, absl::Time now) {
  if (!ErrorOf(device).ok()) {
    return request.buffers->Fail(InGroup(request.spec.parent, ErrorOf(device)));
  }
  rendezvous_->Ask(device, RankOf(device), std::move(request), now);
}

void Worker::Close(int device, uint64_t group, absl::string_view how,
                   absl::Time now) {
  if (group != 0 && ErrorOf(device).ok())
    groups_->Leave(RankOf(device), group, how, now);
}

void Worker::Reform(int device, int min_size, absl::Duration timeout,
                    absl::Time now) {
  Leave(device, collectives::kCalledReform, now);
  if (!groups_ || groups_->AreAllBroken()) RenewUnprovenLinks();
  membership_.Reform(device, min_size, timeout, groups_ ? world().commits() : 0,
                     now);
}

void Worker::ReviewRepeats(absl::Time now) {
  for (int device = 0; device < self_.devices.size(); ++device) {
    const auto& replica = membership_.replicas()[device];
    if (!replica || !replica->repeats || replica->state.waiting) continue;
    const absl::Duration waited = now - replica->asked;
    if (!replica->rank.ok() || !world().error().ok()) {
      Reform(device, replica->state.min_size, replica->timeout - waited, now);
    } else if (!world().calls().empty() ||
               waited >=
                   std::min(cluster::kReformGrace, replica->timeout / 2)) {
      membership_.Confirm(device,
                          world().view().InlineLimit(world().view().self));
    }
  }
}

void Worker::ExtendTimeouts(int device, absl::Duration by) {
  membership_.ExtendTimeout(device, by);
  if (!ErrorOf(device).ok()) return;
  groups_->ExtendTimeouts(RankOf(device), by);
  rendezvous_->ExtendTimeouts(device, by);
}

void Worker::OnStack(int device, collectives::Stack stack, absl::Time now) {
  stacks_.OnAnswer(device, std::move(stack), now);
  if (groups_) groups_->ReportStalls(now);
}

void Worker::Detach(int device, absl::string_view how, absl::Time now) {
  Leave(device, how, now);
  membership_.Detach(device);
}

void Worker::Leave(int device, absl::string_view how, absl::Time now) {
  if (!ErrorOf(device).ok()) return;
  groups_->Leave(RankOf(device), 0, how, now);
  rendezvous_->Fail(device, world().error(), now);
}

void Worker::OnLinksUp(int worker, uint64_t incarnation) {
  peers_.OnLinksUp(worker, incarnation);
  std::erase(unproven_, worker);
  SendHeartbeat(worker);
}

void Worker::OnLinksDown(int worker, absl::Time now) {
  LoseIfStalled(worker, now);
  peers_.OnLinksDown(worker);
  std::erase(unproven_, worker);
  if (!IsMember(worker) || now - woke_ >= kJustAwake ||
      std::count(unanswered_.begin(), unanswered_.end(), worker) == 0) {
    return Lose(worker, kLinksClosed, now);
  }
  if (in_doubt_.empty()) doubt_ends_ = now + kDoubt;
  in_doubt_.push_back(worker);
}

void Worker::WakeUp(absl::Duration gap, absl::Time now) {
  woke_ = now;
  stopped_for_ = gap;
  silent_for_ = now - next_heartbeat_ + cluster::HeartbeatInterval(self_.spec);
  // An epoch may have begun meanwhile, with any of them.
  unanswered_.resize(self_.spec.workers.size());
  std::iota(unanswered_.begin(), unanswered_.end(), 0);
  std::erase(unanswered_, self_.index);
  unproven_.clear();
  if (silent_for_ >= self_.spec.heartbeat_timeout - kTick)
    unproven_ = unanswered_;
  if (!groups_) RenewUnprovenLinks();
  AskUnanswered();
}

// A worker that has given this one up answers no stall query.
void Worker::AskUnanswered() {
  for (const int worker : unanswered_) {
    if (IsMember(worker)) Send(worker, StallQuery{StallQuery::kProbe});
  }
}

// A worker that has given this one up has closed their links. If packets were
// lost meanwhile, TCP may take seconds to say so, and an epoch that began on
// those links would fail at once.
void Worker::RenewUnprovenLinks() {
  for (const int worker : std::exchange(unproven_, {})) {
    network_.ResetLinks(worker);
    peers_.OnLinksDown(worker);
  }
}

// A worker that is still there has said by now whom it blames. Without such
// word, it depends on whether this one was silent for long enough.
void Worker::JudgeClosedLinks(absl::Time now) {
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
  if (blamed.contains(self_.index) ||
      (!closed.empty() &&
       silent_for_ >= self_.spec.heartbeat_timeout - kTick)) {
    Lose(self_.index,
         absl::StrCat("was frozen for ",
                      collectives::FormatSeconds(stopped_for_)),
         now);
  }
  for (const int worker : closed) Lose(worker, kLinksClosed, now);
}

void Worker::Lose(int worker, absl::string_view why, absl::Time now) {
  std::erase(unacknowledged_, worker);
  if (groups_) groups_->LoseWorker(WorkerId{worker}, why, now);
}

// It comes before any other loss of the worker, which then only repeats it.
void Worker::LoseIfStalled(int worker, absl::Time now) {
  if (groups_ && peers_.stalled(worker)) {
    groups_->LoseLink(WorkerId{worker}, peers_.DescribeStall(worker), now);
  }
}

void Worker::OnFrame(int worker, uint64_t incarnation, Frame frame,
                     absl::Time now) {
  const bool goodbye = std::holds_alternative<collectives::Goodbye>(frame.body);
  const int64_t epoch = membership_.view() ? membership_.view()->epoch : 0;
  peers_.OnFrame(worker, frame.group_key, frame.urgent());
  if (const auto* beat = std::get_if<collectives::Heartbeat>(&frame.body);
      beat != nullptr && beat->other_link_stalled) {
    peers_.OnStall(worker, /*control=*/beat->on_data_link);
    OnLinksDown(worker, now);
    return network_.ResetLinks(worker);
  }
  if (frame.epoch <= epoch) {
    Deliver(worker, incarnation, std::move(frame), now);
  } else {
    JudgeClosedLinks(now);
    if (groups_) groups_->Fail(MovedOn(world().view(), frame.epoch), now);
    Hold({worker, incarnation, std::move(frame)}, now);
  }
  if (goodbye) {
    JudgeClosedLinks(now);
    network_.ResetLinks(worker);
    peers_.OnLinksDown(worker);
    Lose(worker, "has shut down", now);
  }
}

void Worker::Hold(EarlyFrame early, absl::Time now) {
  // These two are repeated for as long as they hold.
  if (std::holds_alternative<collectives::Heartbeat>(early.frame.body)) return;
  if (std::holds_alternative<collectives::Break>(early.frame.body)) {
    // It may have been overtaken by frames of the epoch after it. Who has left
    // still matters to that group's subgroups.
    std::erase_if(early_, [&](const EarlyFrame& held) {
      const bool leave_taking =
          std::holds_alternative<collectives::Departure>(held.frame.body) ||
          std::holds_alternative<collectives::Goodbye>(held.frame.body);
      const bool ended =
          held.worker == early.worker &&
          (held.frame.epoch < early.frame.epoch ||
           (held.frame.group_key == early.frame.group_key && !leave_taking));
      if (ended) early_bytes_[held.worker] -= FootprintOf(held.frame);
      return ended;
    });
  }
  early_bytes_[early.worker] += FootprintOf(early.frame);
  if (early_bytes_[early.worker] <= 8 * collectives::kMaxBytesInFlight) {
    early_.push_back(std::move(early));
    return;
  }
  network_.ResetLinks(early.worker);
  OnLinksDown(early.worker, now);
}

void Worker::Deliver(int worker, uint64_t incarnation, Frame frame,
                     absl::Time now) {
  if (const auto* answer = std::get_if<collectives::StallReport>(&frame.body);
      answer != nullptr && answer->id == StallQuery::kProbe) {
    std::erase(unanswered_, worker);
    std::erase(unproven_, worker);
  }
  // Frames have been lost with its links, so all that counts is a Break.
  if (std::count(in_doubt_.begin(), in_doubt_.end(), worker) > 0 &&
      !std::holds_alternative<collectives::Break>(frame.body)) {
    return;
  }
  if (groups_ && frame.epoch == world().view().epoch &&
      peers_.IsInView(worker, incarnation)) {
    groups_->Receive(WorkerId{worker}, frame.group_key, std::move(frame.body),
                     now);
  }
}

void Worker::OnView(std::shared_ptr<const cluster::View> view, absl::Time now) {
  if (leaving_ || !view->Supersedes(membership_.view().get())) return;
  if (groups_) {
    JudgeClosedLinks(now);
    groups_->Fail(MovedOn(world().view(), view->epoch), now);
    rendezvous_->Fail(std::nullopt, world().error(), now);
    membership_.Dismiss(world().error(), world().commits());
    rendezvous_.reset();
    groups_.reset();
  }
  peers_.OnView(*view);
  int64_t inline_bytes = 0;
  if (peers_.IsInView(self_.index, self_.incarnation)) {
    unproven_.clear();
    groups_.emplace(ViewOf(*view), context_);
    rendezvous_.emplace(*groups_, membership_);
    inline_bytes = world().view().InlineLimit(world().view().self);
    network_.Log(absl::StrCat(
        "Epoch ", view->epoch, " of group \"", world().view().name,
        "\" has begun, with a size of ", view->members.size(), "."));
  }
  const int64_t epoch = view->epoch;
  for (const int rank : membership_.Admit(std::move(view), inline_bytes)) {
    if (groups_)
      groups_->Leave(collectives::WorldRank{rank}, 0, collectives::kLeft, now);
  }
  if (now - woke_ < kJustAwake) AskUnanswered();

  std::fill(early_bytes_.begin(), early_bytes_.end(), 0);
  for (EarlyFrame& early : std::exchange(early_, {})) {
    if (early.frame.epoch > epoch) {
      Hold(std::move(early), now);
    } else {
      Deliver(early.worker, early.incarnation, std::move(early.frame), now);
    }
  }
}

void Worker::OnJoinStatus(cluster::JoinStatus join_status, absl::Time now) {
  membership_.OnJoinStatus(std::move(join_status), now);
  if (rendezvous_) rendezvous_->Review(now);
}

std::string Worker::NameOfWorld() const {
  for (const auto& replica : membership_.replicas()) {
    if (replica && !replica->label.empty()) return replica->label;
  }
  return std::string(kWorld);
}

collectives::GroupView Worker::ViewOf(const cluster::View& view) const {
  collectives::GroupView world{.name = NameOfWorld(),
                               .key = view.group_key,
                               .epoch = view.epoch,
                               .segment_bytes = view.tuning.segment_bytes,
                               .inline_bytes = view.tuning.inline_bytes};
  for (const cluster::Member& member : view.members) {
    collectives::GroupView::Member entry{
        .label = cluster::Describe(member, self_.spec),
        .world_rank = collectives::WorldRank{world.size()}};
    if (member.gpu) {
      entry.gpu = member.gpu->index;
      entry.gpu_identity = member.gpu->identity;
      entry.nccl_version = member.gpu->nccl_version;
    }
    world.Add(WorkerId{member.worker},
              self_.spec.workers[member.worker].task.ToString(),
              std::move(entry));
  }
  world.self = world.FindWorker(WorkerId{self_.index});
  return world;
}

void Worker::Tick(absl::Time now) {
  const absl::Duration interval = cluster::HeartbeatInterval(self_.spec);
  if (const absl::Duration gap = clock_.Advance(now);
      gap >= self_.spec.heartbeat_timeout - interval) {
    WakeUp(gap, now);
  }
  if (now >= doubt_ends_) JudgeClosedLinks(now);
  for (const int worker : peers_.TakeStalls()) {
    // If this worker closed the links, the other would take that for its death.
    Send(worker, collectives::Heartbeat{
                     .on_data_link = peers_.last_stall(worker)->control,
                     .other_link_stalled = true});
    LoseIfStalled(worker, now);
  }
  for (const FailureDetector::Loss& loss : peers_.TakeLosses()) {
    LoseIfStalled(loss.worker, now);
    Lose(loss.worker, loss.why, now);
    // Closing sound links would read as a death, perhaps in the next epoch.
    if (!peers_.connected(loss.worker)) network_.ResetLinks(loss.worker);
  }
  membership_.Tick(now);
  ReviewRepeats(now);
  if (groups_) {
    groups_->Tick(now);
    rendezvous_->Review(now);
  }
  if (now < next_heartbeat_) return;
  next_heartbeat_ = now + interval;
  for (int worker = 0; std::cmp_less(worker, self_.spec.workers.size());
       ++worker) {
    if (peers_.connected(worker)) SendHeartbeat(worker);
  }
}

void Worker::SendHeartbeat(int worker) {
  Send(worker, collectives::Heartbeat{.on_data_link = true});
  if (groups_ && world().broken()) {
    Send(worker, collectives::Break{world().breakage()});
  } else {
    Send(worker, collectives::Heartbeat{});
  }
}

void Worker::SayGoodbye() {
  leaving_ = true;
  in_doubt_.clear();
  if (!groups_) return;
  for (const collectives::GroupView::Worker& member : world().view().workers) {
    const int worker = ToInt(member.id);
    // A link that is still being made may yet have frames to deliver.
    if (peers_.connected(worker) ||
        (peers_.awaited(worker) && !world().broken())) {
      Send(worker, collectives::Goodbye{});
      unacknowledged_.push_back(worker);
    }
  }
  // Whatever happens from here on is no reason to fail the others' calls.
  rendezvous_.reset();
  groups_.reset();
}

void Worker::Send(int worker, Frame::Body body) {
  const auto& view = membership_.view();
  network_.Send(WorkerId{worker}, {view ? view->group_key : 0,
                                   view ? view->epoch : 0, std::move(body)});
}

}  // namespace muster::server
