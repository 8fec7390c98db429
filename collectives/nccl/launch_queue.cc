#include "collectives/nccl/launch_queue.h"

#include <algorithm>
#include <utility>

namespace muster::collectives {
namespace {

// A stamp is a time, and below that the id of the worker that proposed it.
constexpr int kWorkerBits = 16;

}  // namespace

LaunchQueue::Turn::Turn(LaunchQueue& queue, std::vector<int> gpus)
    : queue_(queue),
      gpus_(std::move(gpus)),
      stamp_((++queue.clock_ << kWorkerBits) + queue.worker_id_) {
  Enter();
}

void LaunchQueue::Turn::Settle(int64_t highest) {
  Leave();
  stamp_ = highest;
  queue_.clock_ = std::max(queue_.clock_, highest >> kWorkerBits);
  Enter();
}

bool LaunchQueue::Turn::IsNext() const {
  return std::all_of(gpus_.begin(), gpus_.end(),
                     [this](int gpu) { return queue_.First(gpu) == stamp_; });
}

void LaunchQueue::Turn::Enter() {
  for (const int gpu : gpus_) queue_.stamps_[gpu].insert(stamp_);
}

void LaunchQueue::Turn::Leave() {
  for (const int gpu : gpus_) queue_.stamps_[gpu].extract(stamp_);
}

std::optional<int64_t> LaunchQueue::First(int gpu) const {
  const auto found = stamps_.find(gpu);
  if (found == stamps_.end() || found->second.empty()) return std::nullopt;
  return *found->second.begin();
}

}  // namespace muster::collectives
