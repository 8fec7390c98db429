#include "server/worker/stack_collector.h"

#include <utility>

namespace muster::server {
namespace {

using collectives::Stack;

// An answer serves those who ask this much later too.
constexpr absl::Duration kFresh = absl::Milliseconds(20);

}  // namespace

void StackCollector::AskDevice(int device, absl::Time now) {
  Entry& entry = entries_[device];
  const auto& replica = devices_[device];
  if (!replica || now - entry.asked <= kFresh) return;
  entry.asked = now;
  if (!replica->listener->AskForStack()) OnAnswer(device, {}, now);
}

std::optional<Stack> StackCollector::FindDevice(int device, absl::Time asked,
                                                absl::Time now) const {
  const Entry& entry = entries_[device];
  if (entry.answered >= asked - kFresh) return entry.stack;
  if (!devices_[device] || entry.asked < asked - kFresh) return Stack();
  if (now - asked < collectives::kStackPatience) return std::nullopt;
  return Stack{entry.heard >= asked - kFresh ? Stack::State::kHoldsGil
                                             : Stack::State::kStopped};
}

std::optional<Stack> StackCollector::KnownSince(int device, absl::Time since,
                                                absl::Time now) const {
  const Entry& entry = entries_[device];
  if (entry.answered >= since) return entry.stack;
  if (entry.asked < since) return std::nullopt;
  return FindDevice(device, entry.asked, now);
}

void StackCollector::OnAnswer(int device, Stack stack, absl::Time now) {
  Entry& entry = entries_[device];
  entry.heard = now;
  if (stack.state == Stack::State::kHoldsGil) return;
  entry.answered = now;
  entry.stack = std::move(stack);
}

}  // namespace muster::server
