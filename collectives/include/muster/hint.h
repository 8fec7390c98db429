// How a call would like its tensors to travel.

#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace muster {

// The values are those of muster.v1.Hint. All replicas must give the same one.
enum class Hint : uint8_t {
  // The direct schedule, whose bits depend on the layout of devices alone.
  kAuto,
  // Each worker talks only to its two neighbours.
  kRing,
  // NCCL where the group's devices allow it, and otherwise as kAuto.
  kNccl,
};

// "auto", "ring" or "nccl", and back.
absl::string_view NameOf(Hint hint);
absl::StatusOr<Hint> ParseHint(absl::string_view name);

}  // namespace muster
