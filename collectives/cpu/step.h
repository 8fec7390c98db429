// One worker's work on one segment of one block: read it from local replicas,
// fold it with what peers send, pass it on, and write the result.
//
// A Pipeline owns it, and only its thread may call it.

#pragma once

#include <cstdint>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "collectives/agreement/group_view.h"
#include "collectives/base/bytes.h"
#include "collectives/engine/call.h"
#include "collectives/engine/call_buffers.h"
#include "collectives/engine/frame.h"
#include "collectives/kernels/fold.h"
#include "collectives/plan/plan.h"
#include "collectives/plan/schedule.h"

namespace muster::collectives {

class Step {
 public:
  using Sender = absl::FunctionRef<void(int worker, Segment::Form, Bytes)>;

  // Whether this worker has any part in the block.
  static bool IsNeeded(const GroupView& view, const Block& block,
                       const Role& role);

  // Starts on the units [begin, end) of the block. The arguments must outlive
  // it.
  Step(const GroupView& view, const Call& call, const Pass& pass,
       const Block& block, const Role& role, int64_t begin, int64_t end);

  // Takes a peer's segment, or returns false if none such is due.
  bool Accept(int worker, Segment::Form form, Bytes bytes);

  // Whether local replicas have yet to supply their inputs.
  bool awaits_input() const;

  // Does all that can be done now, and returns how many bytes that took.
  int64_t Run(Sender send);

  bool done() const { return !must_produce_ && !must_relay_; }

 private:
  // The participants of `rank`, of all if it is kAll, or none if it is
  // elsewhere.
  absl::Span<const Call::LocalParticipant> ParticipantsOf(int rank) const;
  Layout OutputLayout() const;
  // These three change nothing unless the pass has a codec.
  int64_t WireUnit(int64_t unit) const;
  Bytes Compress(Bytes floats) const;
  Bytes Expand(Bytes narrow) const;
  void Move(Sender send);
  void Reduce(Sender send);
  // Of operands that cover all of the block's.
  void Conclude(const Operands& operands, Sender send);
  void Distribute(const Bytes& result, Sender send);
  void SendOn(const Bytes& result, Sender send) const;

  const GroupView& view_;
  const Call& call_;
  const Pass& pass_;
  const Block& block_;
  const Role& role_;
  const int64_t begin_;
  const int64_t length_;

  // What is left: to make something of the local inputs, and to pass on the
  // result that a peer made.
  bool must_produce_;
  bool must_relay_;
  absl::InlinedVector<CallBuffers::PendingInput, 2> inputs_;
  Operands partials_;
  std::optional<Bytes> result_;
};

}  // namespace muster::collectives
