// Asks a worker's replicas where their programs are, and keeps the answers.
// Many who want to know at once share one question. A state machine; a Node
// owns it.

#pragma once

#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "collectives/base/stack.h"
#include "collectives/group/stack_source.h"
#include "server/worker/device_table.h"

namespace muster::server {

class StackCollector {
 public:
  using Stack = collectives::Stack;

  // `devices` must outlive it.
  explicit StackCollector(const DeviceTable& devices)
      : devices_(devices), entries_(devices.size()) {}

  // These two are as those of StackSource. A free device has no frames.
  void AskDevice(int device, absl::Time now);
  std::optional<Stack> FindDevice(int device, absl::Time asked,
                                  absl::Time now) const;
  // What the last question since then has shown, if anything so far.
  std::optional<Stack> KnownSince(int device, absl::Time since,
                                  absl::Time now) const;

  void OnAnswer(int device, Stack stack, absl::Time now);
  // The device has a new replica.
  void Forget(int device) { entries_[device] = {}; }

 private:
  struct Entry {
    absl::Time asked = absl::InfinitePast();
    // When it last said anything, and when it last said all.
    absl::Time heard = absl::InfinitePast();
    absl::Time answered = absl::InfinitePast();
    Stack stack;
  };

  const DeviceTable& devices_;
  std::vector<Entry> entries_;  // By device.
};

}  // namespace muster::server
