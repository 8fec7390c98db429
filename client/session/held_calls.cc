#include "client/session/held_calls.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "cluster/host/background_thread.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/tensor/tensor_copy.h"

namespace muster::client {
namespace {

// Between two reports that a call is overdue.
constexpr absl::Duration kOverduePeriod = absl::Milliseconds(100);

// cudaStreamPerThread names another stream on each thread, so only the caller's
// can wait for it.
absl::Status AwaitCallersStreams(const CallSpec& spec) {
  constexpr uintptr_t kPerThread = 2;
  absl::Status status;
  const auto await = [&](const TensorView& view) {
    if (view.gpu() &&
        reinterpret_cast<uintptr_t>(view.gpu()->stream) == kPerThread) {
      status.Update(collectives::AwaitStream(view));
    }
  };
  std::for_each(spec.inputs.begin(), spec.inputs.end(), await);
  std::for_each(spec.outputs.begin(), spec.outputs.end(), await);
  for (const IndexedSlices& slices : spec.sparse()) {
    await(slices.values);
    await(slices.indices);
  }
  return status;
}

}  // namespace

HeldCalls::HeldCalls(Submit submit, ReportOverdue report_overdue)
    : submit_(std::move(submit)), report_overdue_(std::move(report_overdue)) {}

HeldCalls::~HeldCalls() {
  {
    const MutexLock lock(mutex_);
    ending_ = changed_ = true;
    wake_.NotifyOne();
  }
  if (thread_.joinable()) thread_.join();
}

bool HeldCalls::HoldsAny(Claim::Order order) {
  if (!holding_) return false;
  const MutexLock lock(mutex_);
  return queues_.contains(order);
}

void HeldCalls::Add(CallSpec spec, const std::shared_ptr<Call>& call) {
  auto entry = std::make_unique<Entry>();
  entry->call = call;
  // A timeout that is not positive stays as it is, to be refused.
  entry->deadline = *spec.timeout > absl::ZeroDuration()
                        ? cluster::MonotonicNow() + *spec.timeout
                        : absl::InfiniteFuture();
  entry->inputs.assign(spec.inputs.begin(), spec.inputs.end());
  entry->outputs.assign(spec.outputs.begin(), spec.outputs.end());
  entry->name = std::string(spec.name);
  spec.inputs = entry->inputs;
  spec.outputs = entry->outputs;
  spec.name = entry->name;
  spec.awaited = false;
  spec.refusal.Update(AwaitCallersStreams(spec));
  entry->spec = std::move(spec);

  const MutexLock lock(mutex_);
  // First, so that a failure to start it leaves no call without an owner.
  if (!thread_.joinable())
    thread_ = cluster::StartBackgroundThread([this] { Run(); });
  Queue& queue = queues_[call->order];
  queue.next_look = std::min(queue.next_look, entry->deadline);
  queue.entries.push_back(std::move(entry));
  holding_ = changed_ = true;
  wake_.NotifyOne();
}

void HeldCalls::Recheck() {
  if (!holding_) return;
  const MutexLock lock(mutex_);
  changed_ = true;
  wake_.NotifyOne();
}

void HeldCalls::Run() {
  const MutexLock lock(mutex_);
  for (;;) {
    changed_ = false;
    absl::Time next_look = cluster::MonotonicNow() + absl::Hours(1);
    for (auto next = queues_.begin(); next != queues_.end();) {
      Queue& queue = next->second;
      if (queue.entries.front()->call->claim.TryProceed()) {
        SubmitFirst(queue);
        changed_ = true;
      }
      if (queue.entries.empty()) {
        next = queues_.erase(next);
        continue;
      }
      CheckDeadlines(next->first, queue);
      next_look = std::min(next_look, queue.next_look);
      ++next;
    }
    holding_ = !queues_.empty();
    if (ending_ && !holding_) return;
    if (!changed_) wake_.Wait(mutex_, next_look - cluster::MonotonicNow());
  }
}

// Later calls stay behind it meanwhile, as its queue stays.
void HeldCalls::SubmitFirst(Queue& queue) {
  std::unique_ptr<Entry> entry = std::move(queue.entries.front());
  queue.entries.pop_front();
  const MutexUnlock unlock(mutex_);
  if (entry->deadline != absl::InfiniteFuture()) {
    entry->spec.timeout = std::max(entry->deadline - cluster::MonotonicNow(),
                                   absl::Milliseconds(1));
  }
  submit_(std::move(entry->spec), entry->call);
  entry.reset();  // To free a tensor may wait for a GPU.
}

void HeldCalls::CheckDeadlines(Claim::Order order, Queue& queue) {
  const absl::Time now = cluster::MonotonicNow();
  if (now < queue.next_look) return;
  queue.next_look = absl::InfiniteFuture();
  for (const auto& entry : queue.entries)
    queue.next_look = std::min(queue.next_look, entry->deadline);
  if (now < queue.next_look) return;
  queue.next_look = now + kOverduePeriod;
  const MutexUnlock unlock(mutex_);
  report_overdue_(order);
}

}  // namespace muster::client
