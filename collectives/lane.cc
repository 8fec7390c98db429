#include "collectives/lane.h"

#include <algorithm>
#include <optional>

#include "collectives/in_place.h"

namespace muster::collectives {
namespace {

// Few stripes stay in the cache, and they keep a busy processor fed. For each
// kLull in which it has had nothing to do, a lane waits for a link or a replica
// rather than for its processor, and opens one more.
constexpr int64_t kLeastOpenStripes = 2;
constexpr int64_t kMostOpenStripes = 8;
constexpr absl::Duration kLull = absl::Milliseconds(1);
// How far a grant reaches past the stripes that its sender has opened.
constexpr int64_t kGrantedStripes = 8;

// Segments shrink as groups grow, so that a stripe stays near this size, until
// they would no longer be worth a frame each.
constexpr int64_t kStripeBytes = int64_t{2} << 20;
constexpr int64_t kLeastSegmentBytes = int64_t{32} << 10;
// A worker's devices have a copy each, and all of those should stay in the
// cache.
constexpr int64_t kSharedSegmentBytes = int64_t{256} << 10;

// After this much, Advance returns so that links and heartbeats get their turn.
constexpr int64_t kBytesPerAdvance = int64_t{256} << 10;

// In the pass's units. Every worker comes to the same length.
int64_t SegmentLength(const Roster& roster, const Pass& pass) {
  int64_t devices = 1;
  for (const Roster::Worker& worker : roster.workers) {
    devices = std::max<int64_t>(devices, worker.ranks);
  }
  // Of all_to_all's blocks, each worker sees only a row and a column.
  const int64_t blocks = std::min(static_cast<int64_t>(pass.blocks.size()),
                                  roster.size() * devices);
  int64_t bytes = std::max(kStripeBytes / blocks / devices, kLeastSegmentBytes);
  if (devices > 1) bytes = std::min(bytes, kSharedSegmentBytes);
  bytes = std::min(bytes / 4096 * 4096, roster.segment_bytes);
  return std::max<int64_t>(bytes / pass.partial_unit(), 1);
}

// The most that a sound peer has sent for stripes that are not yet open. In the
// widest stripe, each of the ranks has a block for each of them.
int64_t MostEarlyBytes(const Roster& roster, int worker) {
  return kGrantedStripes * 2 *
         (kStripeBytes + 2 * kLeastSegmentBytes * roster.size() *
                             roster.workers[worker].ranks);
}

int64_t FootprintOf(const Segment& segment) {
  return segment.bytes.size() + static_cast<int64_t>(sizeof(Segment));
}

void SortAndDeduplicate(std::vector<int>& workers) {
  std::erase(workers, kNobody);
  std::sort(workers.begin(), workers.end());
  workers.erase(std::unique(workers.begin(), workers.end()), workers.end());
}

}  // namespace

Lane::Lane(int id, const Roster& roster, Outbox& outbox, Team& team)
    : id_(id),
      roster_(roster),
      outbox_(outbox),
      team_(team),
      early_bytes_(roster.num_workers()),
      granted_by_(roster.num_workers(), kGrantedStripes),
      granted_to_(roster.num_workers(), kGrantedStripes) {}

void Lane::Add(Call& call, Plan plan) {
  for (Pass& pass : plan) {
    const std::optional<int64_t> in_place = InPlaceLength(roster_, call, pass);
    Leg leg{
        .call = &call,
        .roles = RolesOf(ScheduleOf(roster_, pass),
                         static_cast<int>(pass.blocks.size()), roster_.self),
        .in_place = in_place.has_value(),
        .segment_length = in_place.value_or(SegmentLength(roster_, pass)),
        .first_stripe = added_};
    for (const Role& role : leg.roles) {
      leg.senders.push_back(role.copy_from);
      leg.senders.insert(leg.senders.end(), role.combine_from.begin(),
                         role.combine_from.end());
      leg.receivers.push_back(role.combine_to);
      leg.receivers.insert(leg.receivers.end(), role.copy_to.begin(),
                           role.copy_to.end());
    }
    SortAndDeduplicate(leg.senders);
    SortAndDeduplicate(leg.receivers);
    for (const Block& block : pass.blocks) {
      leg.length = std::max(leg.length, block.length);
    }
    added_ += (leg.length + leg.segment_length - 1) / leg.segment_length;
    leg.end_stripe = added_;
    leg.pass = std::move(pass);
    legs_.push_back(std::move(leg));
  }
  legs_.back().ends_call = true;
}

void Lane::Receive(int worker, Segment segment) {
  ReceiveGrant(worker, segment.grant);
  if (segment.stripe < next_stripe()) {
    Accept(worker, std::move(segment));
    return;
  }
  early_bytes_[worker] += FootprintOf(segment);
  if (segment.stripe >= granted_to_[worker] ||
      early_bytes_[worker] > MostEarlyBytes(roster_, worker)) {
    Violate(worker, "more segments than it had been granted");
    return;
  }
  const int64_t stripe = segment.stripe;
  early_.emplace(stripe, std::pair(worker, std::move(segment)));
}

void Lane::ReceiveGrant(int worker, int64_t limit) {
  granted_by_[worker] = std::max(granted_by_[worker], limit);
}

int64_t Lane::GrantTo(int worker) {
  return granted_to_[worker] = next_stripe() + kGrantedStripes;
}

bool Lane::Advance(absl::Time now) {
  if (legs_.empty()) return false;
  const int64_t lulls = open_.empty() ? 0 : (now - last_progress_) / kLull;
  const int64_t window = std::clamp(std::ssize(open_) + lulls,
                                    kLeastOpenStripes, kMostOpenStripes);
  bool progressed = false;
  while (TryOpen(window)) progressed = true;

  std::erase_if(fetching_, [this](const StepId& id) {
    const Step* step = Find(id);
    if (step != nullptr && step->fetching()) return false;
    ready_.push_back(id);
    return true;
  });
  for (int64_t bytes = 0; !ready_.empty() && bytes < kBytesPerAdvance;) {
    bytes += Run(ready_.front());
    ready_.pop_front();
    progressed = true;
  }

  while (!open_.empty() && open_.front().unfinished == 0) {
    open_.pop_front();
    if (++retired_ < legs_.front().end_stripe) continue;
    if (legs_.front().ends_call) finished_.push_back(legs_.front().call);
    legs_.pop_front();
  }
  if (progressed) last_progress_ = now;
  return progressed;
}

Call* Lane::TakeFinished() {
  if (finished_.empty()) return nullptr;
  Call* call = finished_.front();
  finished_.pop_front();
  return call;
}

Step* Lane::Find(const StepId& id) const {
  if (id.stripe < retired_ || id.block < 0) return nullptr;
  const Stripe& stripe = open_[id.stripe - retired_];
  if (std::cmp_greater_equal(id.block, stripe.steps.size())) return nullptr;
  return stripe.steps[id.block].get();
}

bool Lane::TryOpen(int64_t window) {
  const int64_t next = next_stripe();
  if (next == added_) return false;
  const Leg& leg = *std::find_if(
      legs_.begin(), legs_.end(),
      [next](const Leg& other) { return next < other.end_stripe; });
  // Grants ride on rows and segments. One goes by itself only where those have
  // not kept up, and it does so even if this worker cannot go on just now.
  const int64_t wanted = std::min(next + kGrantedStripes / 2, leg.end_stripe);
  for (const int worker : leg.senders) {
    if (granted_to_[worker] < wanted) Send(worker, Grant{id_, GrantTo(worker)});
  }
  // A stripe in place is as much work as one turn may have.
  if (std::ssize(open_) >= (leg.in_place ? 1 : window)) return false;
  for (const int worker : leg.receivers) {
    if (granted_by_[worker] <= next) return false;
  }
  for (const Call::Seat& seat : leg.call->seats) {
    if (seat.port != nullptr && seat.port->Backlogged()) return false;
  }
  Open(leg);
  return true;
}

void Lane::Open(const Leg& leg) {
  const int64_t number = next_stripe();
  const int64_t begin = (number - leg.first_stripe) * leg.segment_length;
  const auto blocks = static_cast<int>(leg.pass.blocks.size());
  Stripe& stripe = open_.emplace_back();
  if (leg.in_place) {
    return RunInPlace(roster_, *leg.call, leg.pass, begin,
                      std::min(begin + leg.segment_length, leg.length), team_);
  }
  stripe.steps.resize(blocks);
  // Starting past this worker's place puts the blocks that peers wait for ahead
  // of its own, and keeps workers from all turning to the same peer first.
  const int first = (roster_.self + 1) * blocks / roster_.num_workers();
  for (int turn = 0; turn < blocks; ++turn) {
    const int index = (first + turn) % blocks;
    const Block& block = leg.pass.blocks[index];
    const Role& role = leg.roles[index];
    if (begin >= block.length || !Step::IsNeeded(roster_, block, role))
      continue;
    stripe.steps[index] = std::make_unique<Step>(
        roster_, *leg.call, leg.pass, block, role, begin,
        std::min(begin + leg.segment_length, block.length));
    ++stripe.unfinished;
    fetching_.push_back({number, index});
  }
  while (!early_.empty() && early_.begin()->first == number) {
    auto [worker, segment] = std::move(early_.extract(early_.begin()).mapped());
    early_bytes_[worker] -= FootprintOf(segment);
    Accept(worker, std::move(segment));
  }
}

void Lane::Accept(int worker, Segment segment) {
  const StepId id = {segment.stripe, segment.block};
  Step* step = Find(id);
  if (step == nullptr ||
      !step->Accept(worker, segment.form, std::move(segment.bytes))) {
    Violate(worker, "a segment that the plan does not have");
    return;
  }
  ready_.push_back(id);
}

int64_t Lane::Run(const StepId& id) {
  Step* step = Find(id);
  if (step == nullptr) return 0;
  const int64_t bytes =
      step->Run([&](int worker, Segment::Form form, Bytes segment) {
        Send(worker, Segment{id_, id.stripe, id.block, form, std::move(segment),
                             GrantTo(worker)});
      });
  if (step->done()) {
    Stripe& stripe = open_[id.stripe - retired_];
    stripe.steps[id.block].reset();
    --stripe.unfinished;
  }
  return bytes;
}

void Lane::Send(int worker, Frame::Body body) {
  outbox_.Send(roster_.workers[worker].id,
               {roster_.key, roster_.epoch, std::move(body)});
}

void Lane::Violate(int worker, absl::string_view what) {
  if (violation_.status.ok()) violation_ = {worker, absl::InternalError(what)};
}

}  // namespace muster::collectives
