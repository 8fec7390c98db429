#include "server/worker.h"

#include <algorithm>
#include <variant>

#include "absl/strings/str_cat.h"
#include "collectives/fault.h"
#include "collectives/limits.h"

namespace muster::server {
namespace {

using collectives::Frame;

constexpr absl::string_view kWorld = "world";

absl::Status MovedOn(int64_t epoch) {
  return absl::UnavailableError(absl::StrCat(
      "Group \"", kWorld, "\" has moved on to epoch ", epoch,
      " without this replica, which can join it again by reform."));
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
      early_bytes_(self_.spec.workers.size()) {}

absl::StatusOr<int> Worker::Attach(const Application& application,
                                   Listener& listener, absl::Time now) {
  if (leaving_) return absl::UnavailableError("The daemon is shutting down.");
  return membership_.Attach(application, listener, now);
}

void Worker::Submit(int device, collectives::Submission submission,
                    absl::Time now) {
  if (!RankOf(device).ok()) return submission.TurnAway(RankOf(device).status());
  epoch_->Submit(*RankOf(device), std::move(submission), now);
}

void Worker::Cancel(int device, const collectives::Port& port, absl::Time now) {
  if (RankOf(device).ok()) epoch_->Cancel(*RankOf(device), port, now);
}

void Worker::Abort(int device, absl::string_view reason, absl::Time now) {
  if (RankOf(device).ok()) epoch_->Abort(*RankOf(device), reason, now);
}

void Worker::Reform(int device, int min_size, absl::Duration timeout,
                    absl::Time now) {
  if (RankOf(device).ok()) epoch_->Leave(*RankOf(device), "called reform", now);
  membership_.Reform(device, min_size, timeout, epoch_ ? epoch_->commits() : 0,
                     now);
}

void Worker::Detach(int device, absl::string_view how, absl::Time now) {
  if (RankOf(device).ok()) epoch_->Leave(*RankOf(device), how, now);
  membership_.Detach(device);
}

void Worker::OnLinksUp(int worker, uint64_t incarnation) {
  peers_.OnLinksUp(worker, incarnation);
  SendHeartbeat(worker);
}

void Worker::OnLinksDown(int worker, absl::Time now) {
  peers_.OnLinksDown(worker);
  // Peers close their links to a worker that they have given up.
  if (epoch_ && now - woke_ < absl::Seconds(1)) {
    Lose(self_.index,
         absl::StrCat("was frozen for ",
                      collectives::FormatSeconds(stopped_for_)),
         now);
  }
  Lose(worker, "has died or closed its connection", now);
}

void Worker::Lose(int worker, absl::string_view why, absl::Time now) {
  std::erase(unacknowledged_, worker);
  if (epoch_) epoch_->LoseWorker(worker, why, now);
}

void Worker::OnFrame(int worker, uint64_t incarnation, Frame frame,
                     absl::Time now) {
  const bool farewell =
      std::holds_alternative<collectives::Farewell>(frame.body);
  const int64_t epoch = membership_.view() ? membership_.view()->epoch : 0;
  peers_.OnFrame(worker, frame.group_key);
  if (frame.epoch <= epoch) {
    Deliver(worker, incarnation, std::move(frame), now);
  } else {
    if (epoch_) epoch_->Fail(MovedOn(frame.epoch), now);
    Hold({worker, incarnation, std::move(frame)}, now);
  }
  if (farewell) {
    network_.ResetLinks(worker);
    peers_.OnLinksDown(worker);
    Lose(worker, "has shut down", now);
  }
}

void Worker::Hold(EarlyFrame early, absl::Time now) {
  // These two are repeated for as long as they hold.
  if (std::holds_alternative<collectives::Heartbeat>(early.frame.body)) return;
  if (std::holds_alternative<collectives::Break>(early.frame.body)) {
    // It may have been overtaken by frames of the epoch after it.
    std::erase_if(early_, [&](const EarlyFrame& held) {
      const bool ended =
          held.worker == early.worker && held.frame.epoch <= early.frame.epoch;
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
  if (epoch_ && frame.group_key == epoch_->roster().key &&
      frame.epoch == epoch_->roster().epoch &&
      peers_.IsInView(worker, incarnation)) {
    epoch_->Receive(worker, std::move(frame.body), now);
  }
}

void Worker::OnView(std::shared_ptr<const cluster::View> view, absl::Time now) {
  if (leaving_ || !view->Supersedes(membership_.view().get())) return;
  if (epoch_) {
    epoch_->Fail(MovedOn(view->epoch), now);
    membership_.Dismiss(epoch_->error(), epoch_->commits());
    epoch_.reset();
  }
  peers_.OnView(*view);
  int64_t inline_bytes = 0;
  if (peers_.IsInView(self_.index, self_.incarnation)) {
    epoch_ = std::make_unique<collectives::Epoch>(RosterOf(*view), network_,
                                                  journal_);
    inline_bytes = epoch_->roster().InlineLimit(epoch_->roster().self);
    network_.Log(absl::StrCat("Epoch ", view->epoch, " of group \"", kWorld,
                              "\" has begun, with a size of ",
                              view->members.size(), "."));
  }
  const int64_t epoch = view->epoch;
  for (const int rank : membership_.Admit(std::move(view), inline_bytes)) {
    if (epoch_) epoch_->Leave(rank, "left", now);
  }

  std::fill(early_bytes_.begin(), early_bytes_.end(), 0);
  for (EarlyFrame& early : std::exchange(early_, {})) {
    if (early.frame.epoch > epoch) {
      Hold(std::move(early), now);
    } else {
      Deliver(early.worker, early.incarnation, std::move(early.frame), now);
    }
  }
}

collectives::Roster Worker::RosterOf(const cluster::View& view) const {
  collectives::Roster roster{.group = std::string(kWorld),
                             .key = view.group_key,
                             .epoch = view.epoch,
                             .segment_bytes = view.tuning.segment_bytes,
                             .inline_bytes = view.tuning.inline_bytes};
  for (const cluster::Member& member : view.members) {
    roster.Add(member.worker, self_.spec.workers[member.worker].task.ToString(),
               cluster::Describe(member, self_.spec));
  }
  roster.self = roster.FindWorker(self_.index);
  return roster;
}

void Worker::Tick(absl::Time now) {
  const absl::Duration interval = cluster::HeartbeatInterval(self_.spec);
  if (const absl::Duration gap = clock_.Advance(now);
      gap >= self_.spec.heartbeat_timeout - interval) {
    woke_ = now;
    stopped_for_ = gap;
  }
  for (const PeerWatch::Loss& loss : peers_.TakeLosses()) {
    Lose(loss.worker, loss.why, now);
    // Closing sound links would read as a death, perhaps in the next epoch.
    if (!peers_.connected(loss.worker)) network_.ResetLinks(loss.worker);
  }
  membership_.Tick(now);
  if (epoch_) epoch_->Tick(now);
  if (now < next_heartbeat_) return;
  next_heartbeat_ = now + interval;
  for (int worker = 0; std::cmp_less(worker, self_.spec.workers.size());
       ++worker) {
    if (peers_.connected(worker)) SendHeartbeat(worker);
  }
}

void Worker::SendHeartbeat(int worker) {
  if (epoch_ && epoch_->broken()) {
    network_.Send(worker, FrameOf(collectives::Break{epoch_->error()}));
  } else {
    network_.Send(worker, FrameOf(collectives::Heartbeat{}));
  }
}

void Worker::SayFarewell() {
  leaving_ = true;
  if (!epoch_) return;
  const Frame farewell = FrameOf(collectives::Farewell{
      epoch_->broken() ? epoch_->error() : absl::OkStatus()});
  for (const collectives::Roster::Worker& worker : epoch_->roster().workers) {
    // A link that is still being made may yet have frames to deliver.
    if (peers_.connected(worker.id) ||
        (peers_.awaited(worker.id) && !epoch_->broken())) {
      network_.Send(worker.id, farewell);
      unacknowledged_.push_back(worker.id);
    }
  }
  // Whatever happens from here on is no reason to fail the others' calls.
  epoch_.reset();
}

Frame Worker::FrameOf(Frame::Body body) const {
  const auto& view = membership_.view();
  return {view ? view->group_key : 0, view ? view->epoch : 0, std::move(body)};
}

}  // namespace muster::server
