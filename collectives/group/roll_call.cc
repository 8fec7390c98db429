#include "collectives/group/roll_call.h"

#include <algorithm>
#include <utility>

#include "absl/status/status.h"
#include "collectives/base/limits.h"

namespace muster::collectives {

namespace {

bool TakesOthersInputs(const Descriptor& descriptor) {
  const Traits& traits = descriptor.traits();
  return traits.joins || traits.from_root || !descriptor.dense_rows.empty();
}

}  // namespace

RollCall::RollCall(const GroupView& view)
    : view_(view),
      activity_(view.local().size()),
      loads_(view.local().size()),
      unmatched_(view.local().size()),
      row_bytes_(view.num_workers()) {}

Call& RollCall::Enter(int rank, Submission submission, absl::Time now) {
  const int local = view_.LocalOf(rank);
  Queue& queue = QueueOf(submission.key);
  Call& call = CallAt(queue, submission.key, queue.entered[local]++);
  --call.missing_locals;
  ++unmatched_[local];
  // An inline result is handed over whether or not the replica reads it. So
  // those that its own input does not bound take a pipeline, which waits for
  // the replica, once they could add up to more than it may have in flight.
  if (loads_[local].calls * view_.inline_bytes > kMaxBytesInFlight &&
      TakesOthersInputs(submission.descriptor)) {
    call.is_inline = false;
  }
  AddLocal(call, rank, std::move(submission), now);
  return call;
}

Call& RollCall::EnterAlone(int rank, Submission submission, absl::Time now) {
  Call& call = NewCall();
  call.missing_rows = 1;
  call.partner = submission.descriptor.root;
  AddLocal(call, rank, std::move(submission), now);
  return call;
}

void RollCall::AddLocal(Call& call, int rank, Submission submission,
                        absl::Time now) {
  const int local = view_.LocalOf(rank);
  if (submission.buffers != nullptr) {
    const int64_t footprint = submission.footprint();
    call.participants[local] = {std::move(submission.buffers), now,
                                submission.timeout, footprint,
                                submission.asynchronous};
    ++loads_[local].calls;
    ++in_flight_;
    loads_[local].bytes += footprint;
  }
  if (InputBytesOf(submission.descriptor) == 0) submission.input.emplace();
  if (submission.input &&
      submission.input->size() <= view_.InlineLimit(view_.self)) {
    call.inputs[rank] = std::move(submission.input);
  }
  call.table[rank] =
      std::make_shared<const Descriptor>(std::move(submission.descriptor));
  if (call.table[rank]->collective == Collective::kSubgroup) return;
  activity_[local] = {activity_[local].calls + 1,
                      CallSummary(*call.table[rank], call.instance), now};
}

Row RollCall::MakeRow(Call& call) {
  const std::vector<int>& ranks = view_.local().ranks;
  int64_t bytes = 0;
  int previous = -1;
  for (const int rank : ranks) {
    if (previous >= 0 && *call.table[rank] == *call.table[previous])
      call.table[rank] = call.table[previous];
    previous = rank;
    call.is_inline &= call.inputs[rank].has_value();
    if (call.is_inline) bytes += call.inputs[rank]->size();
  }
  CountRow(call);

  Row row{.instance = call.instance};
  if (view_.num_workers() == 1) return row;
  row.descriptors.reserve(ranks.size());
  for (const int rank : ranks) row.descriptors.push_back(call.table[rank]);
  // Once any worker's inputs stay behind, the rest have no use for these.
  if (call.is_inline && ranks.size() == 1) {
    row.inputs = call.inputs[ranks.front()];
  } else if (call.is_inline) {
    Buffer joined = Buffer::Allocate(bytes);
    std::byte* at = joined.data;
    for (const int rank : ranks) {
      call.inputs[rank]->CopyTo(at);
      at += call.inputs[rank]->size();
    }
    row.inputs = std::move(joined).Seal();
  }
  return row;
}

absl::StatusOr<Call*> RollCall::AddRow(int worker, Row row) {
  const GroupView::Worker& peer = view_.workers[worker];
  if (std::cmp_not_equal(row.descriptors.size(), peer.size())) {
    return absl::InternalError("a row with the wrong number of replicas");
  }
  for (const auto& descriptor : row.descriptors) {
    if (descriptor->traits().point_to_point)
      return absl::InternalError("a send as a row");
  }
  // A peer can be ahead by what its replicas have in flight, and by what they
  // have finished with the help of rows that are still on their way here.
  if (row_bytes_[worker] > 4 * kMaxBytesInFlight * peer.size()) {
    return absl::InternalError("more rows than it may have in flight");
  }
  Queue& queue = QueueOf(row.instance.key);
  Call& call = CallAt(queue, row.instance.key, queue.heard[worker]++);
  for (int local = 0; local < peer.size(); ++local)
    call.table[peer.ranks[local]] = std::move(row.descriptors[local]);
  if (call.instance != row.instance) {
    return absl::InternalError("a row out of order");
  }

  call.is_inline &= row.inputs.has_value();
  if (row.inputs) {
    const Bytes inputs = row.inputs->Copy();
    int64_t offset = 0;
    for (const int rank : peer.ranks) {
      const Descriptor& descriptor = *call.table[rank];
      const int64_t size =
          Validate(descriptor).ok() ? InputBytesOf(descriptor) : 0;
      if (size > inputs.size() - offset) {
        return absl::InternalError("a row with too few bytes of input");
      }
      call.inputs[rank] = inputs.Slice(offset, size);
      offset += size;
    }
    if (offset != inputs.size()) {
      return absl::InternalError("a row with too many bytes of input");
    }
  }
  row_bytes_[worker] += RowFootprint(call, worker);
  CountRow(call);
  return &call;
}

std::shared_ptr<CallBuffers> RollCall::Release(Call& call, int local) {
  Call::LocalParticipant& participant = call.participants[local];
  if (participant.buffers != nullptr) {
    --loads_[local].calls;
    --in_flight_;
    loads_[local].bytes -= participant.footprint;
  }
  return std::move(participant.buffers);
}

void RollCall::Clear() {
  ordered_.calls.clear();
  keyed_.clear();
  calls_.clear();
}

bool RollCall::IsAbsent(int local, const Instance& instance) const {
  if (!instance.key) return entered(local) < instance.number;
  // The peer lacks this worker's row, so it waits in the oldest call of the key
  // for which there is none yet, or in a later one.
  const auto queue = keyed_.find(*instance.key);
  if (queue == keyed_.end()) return true;
  const std::vector<int64_t>& entered = queue->second.entered;
  return entered[local] == *std::min_element(entered.begin(), entered.end());
}

RollCall::Queue& RollCall::QueueOf(std::optional<int64_t> key) {
  Queue& queue = key ? keyed_[*key] : ordered_;
  queue.entered.resize(view_.local().size());
  queue.heard.resize(view_.num_workers());
  return queue;
}

Call& RollCall::CallAt(Queue& queue, std::optional<int64_t> key,
                       int64_t index) {
  const auto place = static_cast<size_t>(index - queue.completed);
  if (place < queue.calls.size()) return *queue.calls[place];
  Call& call = NewCall();
  call.instance = {.key = key, .number = key ? 0 : index + 1};
  call.missing_locals = view_.local().size();
  call.missing_rows = view_.num_workers();
  queue.calls.push_back(&call);
  return call;
}

Call& RollCall::NewCall() {
  Call& call = calls_.emplace_back();
  call.serial = ++serials_;
  call.position = std::prev(calls_.end());
  call.table.resize(view_.size());
  call.inputs.resize(view_.size());
  call.participants.resize(view_.local().size());
  return call;
}

void RollCall::CountRow(Call& call) {
  if (--call.missing_rows > 0) return;
  // Tables of one key complete in order, so this call heads its queue.
  Queue& queue = QueueOf(call.instance.key);
  queue.calls.pop_front();
  ++queue.completed;
  if (call.instance.key && queue.calls.empty()) {
    keyed_.erase(*call.instance.key);
  }
  for (int& count : unmatched_) --count;
  for (int worker = 0; worker < view_.num_workers(); ++worker) {
    if (worker != view_.self) row_bytes_[worker] -= RowFootprint(call, worker);
  }
}

int64_t RollCall::RowFootprint(const Call& call, int worker) const {
  const GroupView::Worker& peer = view_.workers[worker];
  int64_t bytes = 0;
  for (const int rank : peer.ranks) {
    bytes += FootprintOf(*call.table[rank]) +
             (call.inputs[rank] ? call.inputs[rank]->size() : 0);
  }
  return bytes;
}

}  // namespace muster::collectives
