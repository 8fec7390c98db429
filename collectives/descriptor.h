// What a replica says it is doing in one call. A plain value that comes from a
// client or a peer: trust none of it before Validate.

#ifndef MUSTER_COLLECTIVES_DESCRIPTOR_H_
#define MUSTER_COLLECTIVES_DESCRIPTOR_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/shape.h"
#include "muster/dtype.h"
#include "muster/hint.h"

namespace muster::collectives {

// The values are those of muster.v1.Collective.
enum class Collective : uint8_t {
  kUnspecified,
  kBarrier,
  kCommit,
  kAllGather,
  kAllReduce,
};

// What a collective makes of a descriptor. It ignores the other fields.
struct Traits {
  absl::string_view name;
  // Combines the inputs by `op`.
  bool reduces = false;
  // Joins the inputs along `axis`, on which they may differ in length.
  bool joins = false;
};

const Traits& TraitsOf(Collective collective);

using Specs = absl::InlinedVector<TensorSpec, 1>;

struct Descriptor {
  Collective collective = Collective::kUnspecified;
  Specs inputs;
  // The outputs that the replica brought, or none if it takes what comes.
  Specs outputs;
  int axis = 0;
  ReduceOp op = ReduceOp::kSum;
  Hint hint = Hint::kAuto;
  bool padded = false;
  bool strict = false;
  bool vote = false;
  std::string name;
  // The replica's own reason why the call cannot go ahead.
  absl::Status refusal;

  const Traits& traits() const { return TraitsOf(collective); }
  bool operator==(const Descriptor&) const = default;
};

// Every replica's descriptor, by rank. Equal neighbours may share one.
using Table = std::vector<std::shared_ptr<const Descriptor>>;

// The refusal, or else the first fault that the descriptor has on its own:
// INVALID_ARGUMENT, UNIMPLEMENTED or RESOURCE_EXHAUSTED.
absl::Status Validate(const Descriptor& descriptor);

// A small descriptor that takes the turn of `descriptor` and fails the call.
Descriptor Refusing(const Descriptor& descriptor, const absl::Status& reason);

// These two take what has passed Validate.
int64_t BytesOf(absl::Span<const TensorSpec> specs);
int AxisOf(const Descriptor& descriptor, const TensorSpec& input);

// Roughly the memory that the descriptor occupies.
int64_t FootprintOf(const Descriptor& descriptor);

// Tells a group's calls apart within an epoch. Calls with an explicit key match
// first in, first out per key; the others match by their number, from 1.
struct Instance {
  std::optional<int64_t> key;
  int64_t number = 0;  // 0 with a key.

  bool operator==(const Instance&) const = default;
};

// `all_gather #41 "logits" (axis 0)`, or `all_reduce with key 7`.
std::string Title(const Descriptor& descriptor, const Instance& instance);

}  // namespace muster::collectives

#endif  // MUSTER_COLLECTIVES_DESCRIPTOR_H_
