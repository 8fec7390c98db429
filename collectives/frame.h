// What workers say to each other, and the seam through which they say it.
// proto/muster/v1/peer.proto is the same on the wire.

#ifndef MUSTER_COLLECTIVES_FRAME_H_
#define MUSTER_COLLECTIVES_FRAME_H_

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "collectives/bytes.h"
#include "collectives/descriptor.h"

namespace muster::collectives {

// A worker's row in the roll call of one instance.
struct Row {
  Instance instance;
  // One for each of the worker's ranks.
  Table descriptors;
  // Their inputs one after another, if all are small enough to ride along.
  std::optional<Bytes> inputs;
  // As in Grant, for the lane that this call would take.
  int64_t grant = 0;
};

// One block's share of one stripe.
struct Segment {
  enum class Form : uint8_t {
    kFinal,        // To be copied.
    kInput,        // To be combined, and still in the input's dtype.
    kAccumulator,  // To be combined.
  };

  int lane = 0;
  int64_t stripe = 0;
  int block = 0;
  Form form = Form::kFinal;
  Bytes bytes;
  int64_t grant = 0;  // As in Grant.
};

// The sender has room for segments of the stripes below `limit`.
struct Grant {
  int lane = 0;
  int64_t limit = 0;
};

// From the first worker: the oldest call of this key that has tensors to move
// is next in the keyed lane.
struct Launch {
  int64_t key = 0;
};

// A replica left with no call unfinished, so the sender has no more rows. Calls
// that have its row go on, and all others fail with `error`.
struct Departure {
  absl::Status error;
};

// The sender is exiting, and has sent all that it owes.
struct Farewell {
  // Set if the epoch is broken, since this frame may overtake a Break.
  absl::Status error;
};

// Every call of the epoch fails with `error`. It also takes the place of a
// broken epoch's heartbeats, for a peer whose link was down at the time.
struct Break {
  absl::Status error;
};

// Asks which of the receiver's replicas hold up a call.
struct Inquiry {
  int64_t id = 0;
  Instance instance;
};

struct Testimony {
  struct Holdup {
    int rank = 0;
    // Whether it has yet to make the call, or else has stopped moving tensors.
    bool absent = false;
    std::string text;
  };

  int64_t id = 0;
  std::vector<Holdup> holdups;
};

struct Heartbeat {};

struct Frame {
  using Body = std::variant<Heartbeat, Row, Segment, Grant, Launch, Departure,
                            Farewell, Break, Inquiry, Testimony>;

  // Whether the frame takes the control link, where it never waits behind
  // tensors. The others keep their order among themselves on the data link.
  bool urgent() const {
    return std::holds_alternative<Break>(body) ||
           std::holds_alternative<Inquiry>(body) ||
           std::holds_alternative<Testimony>(body) ||
           std::holds_alternative<Heartbeat>(body);
  }

  uint64_t group_key = 0;
  int64_t epoch = 0;
  Body body;
};

// A state machine's way out. No method blocks, fails or calls back into it.
class Outbox {
 public:
  virtual ~Outbox() = default;

  // `worker_id` is a place in the cluster. A link that loses a frame closes,
  // and its owner then reports the worker lost.
  virtual void Send(int worker_id, Frame frame) = 0;

  virtual void Log(absl::string_view message) = 0;
};

}  // namespace muster::collectives

#endif  // MUSTER_COLLECTIVES_FRAME_H_
