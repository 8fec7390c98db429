// The seam between a call and one local replica: where the replica's input
// comes from and where its output goes. The daemon has them in host memory and
// on GPUs.
//
// It hears Answer, or Fail, or else Begin, its transfers, and then Finish
// or Fail. A check has no transfers. No method blocks or calls back into the
// collectives.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/agreement/agreement.h"
#include "collectives/base/bytes.h"
#include "collectives/folding/replica_fold.h"
#include "collectives/tensor/layout.h"

namespace muster::collectives {

struct Call;
struct GpuTensors;

enum class Progress : uint8_t { kNone, kLaunched, kFinished };

// The replicas of a group on one host, with the FoldArea that they have been
// offered. Destroying it takes that back.
class Folders {
 public:
  virtual ~Folders() = default;

  // Has them fold a call whose buffers all CanFold. It returns false, and does
  // nothing, unless every one has mapped the area by now.
  virtual bool Start(const Call& call,
                     absl::Span<const Reduction> reductions) = 0;
};

class CallBuffers {
 public:
  // Gets its value once the replica has supplied the bytes.
  using PendingInput = std::shared_ptr<const std::optional<Bytes>>;

  virtual ~CallBuffers() = default;

  // Ends a call that the roll call was enough for.
  virtual void Answer(const Outcome& outcome, const Bytes& output) = 0;

  virtual void Begin(const Outcome& outcome) = 0;
  virtual PendingInput ReadInput(const Layout& input) = 0;
  // Memory that, once written, costs least to WriteOutput to `output`.
  virtual Buffer Reserve(const Layout& output) = 0;
  // The memory of bytes that ReadInput gave, if a result of their size may be
  // written over them, and passed to WriteOutput with no copy. It is in the
  // cache by then, which reserved memory is not.
  virtual std::optional<Buffer> Reclaim(const Bytes& /*input*/) {
    return std::nullopt;
  }
  virtual void WriteOutput(const Layout& output, const Bytes& bytes) = 0;
  // After Begin: the whole input and the whole output, where the daemon can use
  // them in place. Ask again in each turn of the event loop.
  struct Mapped {
    Bytes::Piece input;
    std::byte* output = nullptr;
  };
  virtual Mapped mapped() const { return {}; }
  // After Begin: whether the replica can take part in a ReplicaFold.
  virtual bool CanFold() const { return false; }
  // For a call whose buffers all can: offers its replicas an area. Or null.
  virtual std::unique_ptr<Folders> OfferArea(const Call& /*call*/) {
    return nullptr;
  }
  // After Folders::Start: whether the replica has said that it is done.
  virtual bool HasFolded() const { return false; }
  // Of a call on a GPU, once its tensors may be used: where they are. Otherwise
  // null. The replica does not hear that the call has ended while this is held.
  virtual std::shared_ptr<const GpuTensors> OnGpu() { return nullptr; }

  // Whether no more work should start, as too much output waits for the replica
  // or its tensors may not be used yet.
  virtual bool Backlogged() const = 0;
  // Whether the replica has owed an answer for a while.
  virtual bool Stalled(absl::Time now) const = 0;
  // Whether the replica wants the call to time out now, as a later one that it
  // holds back until this one ends has run out of time, or its delegate has.
  virtual bool Overdue() const { return false; }
  // Whether the program waits for the call, as far as it has said.
  virtual bool Awaited() const { return true; }
  // Of a check: how far the replica has said that its delegate is.
  virtual Progress progress() const { return Progress::kNone; }
  // Frames on their way to peers may still borrow what it has handed out.
  virtual void Finish() = 0;

  virtual void Fail(const absl::Status& error) = 0;

  // Tells the replica whom a long call waits for.
  virtual void Warn(absl::string_view message) = 0;
};

}  // namespace muster::collectives
