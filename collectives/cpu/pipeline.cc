#include "collectives/cpu/pipeline.h"

#include <algorithm>
#include <optional>

#include "collectives/cpu/in_place.h"

namespace muster::collectives {
namespace {

// Few stripes stay in the cache, and they keep a busy processor fed. For each
// lull in which it has had nothing to do, a pipeline waits for a link or a
// replica rather than for its processor, and opens one more.
struct Window {
  int64_t least_stripes;
  absl::Duration lull;
};
constexpr Window kUsualWindow = {2, absl::Milliseconds(1)};
// With a daemon on every core, the others feed the processor and share its
// cache, and a short lull is only their turn.
constexpr Window kCrowdedWindow = {1, absl::Milliseconds(8)};
constexpr int64_t kMostOpenStripes = 8;
// How far a credit reaches past the stripes that its sender has opened.
constexpr int64_t kCreditStripes = 8;

// Segments shrink as groups grow, so that a stripe stays near this size, until
// they would no longer be worth a frame each.
constexpr int64_t kStripeBytes = int64_t{2} << 20;
constexpr int64_t kLeastSegmentBytes = int64_t{32} << 10;
// A worker's devices have a copy each, and a step has a segment from each of
// its peers. All of those should stay in the cache.
constexpr int64_t kSharedSegmentBytes = int64_t{256} << 10;

// After this much, Advance returns so that links and heartbeats get their turn.
constexpr int64_t kBytesPerAdvance = int64_t{256} << 10;

// In the pass's units. Every worker comes to the same length.
int64_t SegmentLength(const GroupView& view, const Pass& pass) {
  int64_t devices = 1;
  for (const GroupView::Worker& worker : view.workers) {
    devices = std::max<int64_t>(devices, worker.size());
  }
  // Of all_to_all's blocks, each worker sees only a row and a column.
  const int64_t blocks =
      std::min(static_cast<int64_t>(pass.blocks.size()), view.size() * devices);
  int64_t bytes = std::max(kStripeBytes / blocks / devices, kLeastSegmentBytes);
  if (devices > 1 || blocks >= 4) bytes = std::min(bytes, kSharedSegmentBytes);
  bytes = std::min(bytes / 4096 * 4096, view.segment_bytes);
  return std::max<int64_t>(bytes / pass.partial_unit(), 1);
}

// The most that a sound peer has sent for stripes that are not yet open. In the
// widest stripe, each of the ranks has a block for each of them.
int64_t MostEarlyBytes(const GroupView& view, int worker) {
  return kCreditStripes * 2 *
         (kStripeBytes +
          2 * kLeastSegmentBytes * view.size() * view.workers[worker].size());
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

Pipeline::Pipeline(int id, const GroupView& view, Outbox& outbox,
                   ThreadPool& pool)
    : id_(id),
      view_(view),
      outbox_(outbox),
      pool_(pool),
      early_bytes_(view.num_workers()),
      credit_from_(view.num_workers(), kCreditStripes),
      credit_to_(view.num_workers(), kCreditStripes) {}

void Pipeline::Add(Call& call, Plan plan) {
  for (Pass& pass : plan) {
    const std::optional<int64_t> in_place = InPlaceLength(view_, call, pass);
    PassState state{
        .call = &call,
        .roles = RolesOf(ScheduleOf(view_, pass),
                         static_cast<int>(pass.blocks.size()), view_.self),
        .in_place = in_place.has_value(),
        .segment_length = in_place.value_or(SegmentLength(view_, pass)),
        .first_stripe = added_};
    for (const Role& role : state.roles) {
      state.senders.push_back(role.copy_from);
      state.senders.insert(state.senders.end(), role.combine_from.begin(),
                           role.combine_from.end());
      state.receivers.push_back(role.combine_to);
      state.receivers.insert(state.receivers.end(), role.copy_to.begin(),
                             role.copy_to.end());
    }
    SortAndDeduplicate(state.senders);
    SortAndDeduplicate(state.receivers);
    for (const Block& block : pass.blocks) {
      state.length = std::max(state.length, block.length);
    }
    added_ += (state.length + state.segment_length - 1) / state.segment_length;
    state.end_stripe = added_;
    state.pass = std::move(pass);
    passes_.push_back(std::move(state));
  }
  passes_.back().ends_call = true;
}

void Pipeline::Receive(int worker, Segment segment) {
  ReceiveCredit(worker, segment.credit);
  if (segment.stripe < next_stripe()) {
    Accept(worker, std::move(segment));
    return;
  }
  early_bytes_[worker] += FootprintOf(segment);
  if (segment.stripe >= credit_to_[worker] ||
      early_bytes_[worker] > MostEarlyBytes(view_, worker)) {
    Reject(worker, "more segments than it had credit for");
    return;
  }
  const int64_t stripe = segment.stripe;
  early_.emplace(stripe, std::pair(worker, std::move(segment)));
}

void Pipeline::ReceiveCredit(int worker, int64_t limit) {
  credit_from_[worker] = std::max(credit_from_[worker], limit);
}

int64_t Pipeline::CreditFor(int worker) {
  return credit_to_[worker] = next_stripe() + kCreditStripes;
}

bool Pipeline::Advance(absl::Time now) {
  if (passes_.empty()) return false;
  const auto [least, lull] = view_.is_crowded() ? kCrowdedWindow : kUsualWindow;
  const int64_t lulls = open_.empty() ? 0 : (now - last_progress_) / lull;
  const int64_t window =
      std::clamp(std::ssize(open_) + lulls, least, kMostOpenStripes);
  bool progressed = false;
  while (TryOpen(window)) progressed = true;

  std::erase_if(reading_, [this](const StepId& id) {
    const Step* step = Find(id);
    if (step != nullptr && step->awaits_input()) return false;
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
    if (++retired_ < passes_.front().end_stripe) continue;
    if (passes_.front().ends_call) finished_.push_back(passes_.front().call);
    passes_.pop_front();
  }
  if (progressed) last_progress_ = now;
  return progressed;
}

Call* Pipeline::TakeFinished() {
  if (finished_.empty()) return nullptr;
  Call* call = finished_.front();
  finished_.pop_front();
  return call;
}

Step* Pipeline::Find(const StepId& id) const {
  if (id.stripe < retired_ || id.block < 0) return nullptr;
  const Stripe& stripe = open_[id.stripe - retired_];
  if (std::cmp_greater_equal(id.block, stripe.steps.size())) return nullptr;
  return stripe.steps[id.block].get();
}

bool Pipeline::TryOpen(int64_t window) {
  const int64_t next = next_stripe();
  if (next == added_) return false;
  const PassState& state = *std::find_if(
      passes_.begin(), passes_.end(),
      [next](const PassState& other) { return next < other.end_stripe; });
  // Rows and segments carry credit. It goes by itself only where those have
  // not kept up, and it does so even if this worker cannot go on just now.
  const int64_t wanted = std::min(next + kCreditStripes / 2, state.end_stripe);
  for (const int worker : state.senders) {
    if (credit_to_[worker] < wanted)
      outbox_.SendInGroup(view_, worker, Credit{id_, CreditFor(worker)});
  }
  // A stripe in place is as much work as one turn may have.
  if (std::ssize(open_) >= (state.in_place ? 1 : window)) return false;
  for (const int worker : state.receivers) {
    if (credit_from_[worker] <= next) return false;
  }
  for (const Call::LocalParticipant& participant : state.call->participants) {
    if (participant.buffers != nullptr && participant.buffers->Backlogged())
      return false;
  }
  Open(state);
  return true;
}

void Pipeline::Open(const PassState& state) {
  const int64_t number = next_stripe();
  const int64_t begin = (number - state.first_stripe) * state.segment_length;
  const auto blocks = static_cast<int>(state.pass.blocks.size());
  Stripe& stripe = open_.emplace_back();
  if (state.in_place) {
    return RunInPlace(view_, *state.call, state.pass, begin,
                      std::min(begin + state.segment_length, state.length),
                      pool_);
  }
  stripe.steps.resize(blocks);
  // Starting past this worker's place puts the blocks that peers wait for ahead
  // of its own, and keeps workers from all turning to the same peer first.
  const int first = (view_.self + 1) * blocks / view_.num_workers();
  for (int turn = 0; turn < blocks; ++turn) {
    const int index = (first + turn) % blocks;
    const Block& block = state.pass.blocks[index];
    const Role& role = state.roles[index];
    if (begin >= block.length || !Step::IsNeeded(view_, block, role)) continue;
    stripe.steps[index] = std::make_unique<Step>(
        view_, *state.call, state.pass, block, role, begin,
        std::min(begin + state.segment_length, block.length));
    ++stripe.unfinished;
    reading_.push_back({number, index});
  }
  while (!early_.empty() && early_.begin()->first == number) {
    auto [worker, segment] = std::move(early_.extract(early_.begin()).mapped());
    early_bytes_[worker] -= FootprintOf(segment);
    Accept(worker, std::move(segment));
  }
}

void Pipeline::Accept(int worker, Segment segment) {
  const StepId id = {segment.stripe, segment.block};
  Step* step = Find(id);
  if (step == nullptr ||
      !step->Accept(worker, segment.form, std::move(segment.bytes))) {
    Reject(worker, "a segment that the plan does not have");
    return;
  }
  ready_.push_back(id);
}

int64_t Pipeline::Run(const StepId& id) {
  Step* step = Find(id);
  if (step == nullptr) return 0;
  const int64_t bytes =
      step->Run([&](int worker, Segment::Form form, Bytes segment) {
        outbox_.SendInGroup(view_, worker,
                            Segment{id_, id.stripe, id.block, form,
                                    std::move(segment), CreditFor(worker)});
      });
  if (step->done()) {
    Stripe& stripe = open_[id.stripe - retired_];
    stripe.steps[id.block].reset();
    --stripe.unfinished;
  }
  return bytes;
}

void Pipeline::Reject(int worker, absl::string_view what) {
  error_.Update(view_.BlameBadFrame(worker, what));
}

}  // namespace muster::collectives
