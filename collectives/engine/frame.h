// What workers say to each other, and the seam through which they say it.
// proto/muster/v1/peer.proto is the same on the wire.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "collectives/agreement/descriptor.h"
#include "collectives/agreement/group_view.h"
#include "collectives/base/bytes.h"
#include "collectives/base/ids.h"
#include "collectives/engine/stall_report.h"

namespace muster::collectives {

// A worker's row in the roll call of one instance.
struct Row {
  Instance instance;
  // One for each of the worker's ranks.
  Table descriptors;
  // Their inputs one after another, if all are small enough to go inline.
  std::optional<Bytes> inputs;
  // As in Credit, for the pipeline that this call would take.
  int64_t credit = 0;
  // Which of the worker's replicas came last. -1 if a relay has not kept that.
  int latest = 0;
};

// The rows of consecutive workers in one roll call, or a piece of them.
struct JoinedRows {
  struct Run {
    int kind = 0;  // A place in `kinds`.
    int replicas = 0;
  };

  // The memory that it takes up.
  int64_t footprint() const {
    int64_t bytes = inputs ? inputs->size() : 0;
    for (const auto& kind : kinds) bytes += FootprintOf(*kind);
    return bytes + static_cast<int64_t>(runs.size() * sizeof(Run));
  }

  Instance instance;
  // The descriptors, and whose they are: by worker, and then by rank.
  Table kinds;
  std::vector<Run> runs;
  // As in Row, if every worker's has them.
  std::optional<Bytes> inputs;
  int latest = 0;  // The rank that came last.
};

// From a child in the tree, its subtree's rows. From the parent, whole tables.
struct Relay {
  std::vector<JoinedRows> calls;
};

// One block's share of one stripe.
struct Segment {
  enum class Form : uint8_t {
    kFinal,        // To be copied.
    kInput,        // To be combined, and still in the input's dtype.
    kAccumulator,  // To be combined.
  };

  int pipeline = 0;
  int64_t stripe = 0;
  int block = 0;
  Form form = Form::kFinal;
  Bytes bytes;
  int64_t credit = 0;  // As in Credit.
};

// The sender has room for segments of the stripes below `limit`.
struct Credit {
  int pipeline = 0;
  int64_t limit = 0;
};

// From the first worker: the oldest call of this key that has tensors to move
// is next in the keyed pipeline.
struct NextKeyed {
  int64_t key = 0;
};

// A replica's Send, for the worker of the rank that it names.
struct SendRequest {
  int64_t id = 0;
  int rank = 0;
  std::shared_ptr<const Descriptor> descriptor;
  std::optional<Bytes> input;  // If it is small enough to go inline.
};

// A Recv has matched a SendRequest. Unless an engine has its bytes to move, the
// call is over. For the CPU engine, it is next in the pipeline between the two
// workers.
struct SendAck {
  int64_t id = 0;
  absl::Status error;
  EngineKind engine = EngineKind::kNone;
};

// From the first worker: NCCL's unique id for this group and epoch. To it, and
// empty: a request for that.
struct NcclId {
  std::string id;
};

// The sender's progress with an NCCL call, for the call's other workers.
struct NcclVote {
  // Calls with one id are voted on first in, first out. A Send has its
  // request's id for a number.
  struct CallId {
    auto operator<=>(const CallId&) const = default;

    Instance instance;
    std::optional<int> sender;
  };
  static constexpr int64_t kFinished = 0;

  CallId call;
  // A proposal for the LaunchQueue, which says that the sender could launch.
  int64_t stamp = kFinished;
};

// A replica has left, so the sender has no more rows. Calls that have its row
// go on, as do Sends and Recvs between other replicas, and all others fail.
struct Departure {
  int rank = 0;
  std::string event;  // Completes "rank 2 ...".
  // Whether it said that it was leaving, and neither for the next epoch nor
  // because it had been told of a loss.
  bool orderly = false;
  // Why the sender's calls fail, which may be an earlier departure.
  absl::Status error;
  // Whether all calls must fail. The Break that says so may never be read, if
  // this frame is followed by a Goodbye.
  bool broken = false;
  // The first cause of the error that it had been told, if it leaves for one.
  absl::Status cause;
  // As RowExchange::relayed. Those tables may still be on their way.
  int64_t relayed = 0;
};

// The sender is exiting. Its replicas have left, and it has sent all that it
// owes.
struct Goodbye {};

// Every call of the epoch fails with `error`. It also takes the place of a
// broken epoch's heartbeats, for a peer whose link was down at the time.
struct Break {
  absl::Status error;
};

// Those of the sender's replicas that watch the group have heard of its break.
struct Heard {};

// A replica of the sender has been refused this attempt at a subgroup.
struct Refusal {
  absl::Status error;
  int64_t parent_calls = 0;  // As in Attempts::Failure.
};

// Each link has its own, so that one that stalls alone is noticed.
struct Heartbeat {
  bool on_data_link = false;
  // The sender hears nothing on the other link. The receiver closes both.
  bool other_link_stalled = false;
  // The sender diverts no more frames.
  bool changes_over = false;
};

struct Frame {
  using Body =
      std::variant<Heartbeat, Row, Segment, Credit, NextKeyed, SendRequest,
                   SendAck, NcclId, NcclVote, Departure, Goodbye, Break, Heard,
                   Refusal, StallQuery, StallReport, Relay>;

  // Whether the frame takes the control link, where it never waits behind
  // tensors. The others keep their order among themselves on the data link.
  bool on_control_link() const {
    if (is_diverted) return true;
    if (const auto* beat = std::get_if<Heartbeat>(&body)) {
      return !beat->on_data_link;
    }
    return std::holds_alternative<Break>(body) ||
           std::holds_alternative<Heard>(body) ||
           std::holds_alternative<StallQuery>(body) ||
           std::holds_alternative<StallReport>(body);
  }

  uint64_t group_key = 0;
  int64_t epoch = 0;
  Body body;
  // As cluster::JobIdOf and cluster::View::run. Both are 0 without a name.
  uint64_t job = 0;
  uint64_t run = 0;
  // Whether it takes the control link only as there is no data link yet.
  bool is_diverted = false;
};

// A state machine's way out. No method blocks, fails or calls back into it.
class Outbox {
 public:
  virtual ~Outbox() = default;

  // A link that loses a frame closes, and its owner then reports the worker
  // lost.
  virtual void Send(WorkerId worker, Frame frame) = 0;
  void SendInGroup(const GroupView& view, int worker, Frame::Body body) {
    Send(view.workers[worker].id, {view.key, view.epoch, std::move(body)});
  }

  virtual void Log(absl::string_view message) = 0;
};

}  // namespace muster::collectives
