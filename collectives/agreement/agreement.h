// The pure function at the heart of the roll call. Every worker applies it to
// the same table, so all reach the same answer without another word.

#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "collectives/agreement/descriptor.h"
#include "collectives/agreement/group_view.h"

namespace muster::collectives {

// What a call yields for one replica, apart from the bytes of its outputs.
struct Outcome {
  Specs outputs;
  // Of a call that joins: each rank's length along the axis, for one tensor
  // after another.
  std::vector<int64_t> lengths;
  // Of a commit: whether every replica voted for it.
  bool verdict = false;
  // Of an all-reduce or an all-gather: the ranks that set their vote, if only
  // some did.
  std::vector<int> voters;
  // Of a Recv: the sender.
  int source = 0;
  // For each sparse tensor, whether it is summed in dense form. If not, its two
  // outputs are all ranks' indices and values, joined. If so, they are a bool
  // for each row that some rank has, and the sum in the reduction's accumulator
  // type. The replica must then supply the same two for its own part, and its
  // input becomes: the dense tensors, these pairs, and then the other sparse
  // tensors. Either way it is the replica that divides a mean.
  std::vector<bool> densified;
  // What the replica must convert its flexible inputs to, if it must.
  std::vector<TensorSpec> inputs;
  // For a replica with placeholders: the note of the root or the sender.
  std::shared_ptr<const std::string> note;
};

// Whether all workers have every input from the roll call, or must move them:
// by the CPU engine, or by NCCL.
enum class Path : uint8_t { kInline, kPipeline, kNccl };

struct Agreement {
  const Outcome& For(int rank) const {
    return outcomes[outcomes.size() == 1 ? 0 : rank];
  }

  Path path = Path::kPipeline;
  // By rank, or a single one if all get the same.
  absl::InlinedVector<Outcome, 1> outcomes;
  // If any input is flexible, the table as it is once they have adapted.
  Table adapted;
  // Whether the inputs are small enough to go inline, whether or not they did.
  bool small = false;
};

// The agreement, or else one error that names the ranks and fields at fault. It
// looks for bad arguments, then for disagreement, then for outputs that cannot
// hold the result. `is_inline` is whether all inputs came with the table.
absl::StatusOr<Agreement> Agree(const GroupView& view, const Instance& instance,
                                const Table& table, bool is_inline);

// The same for a Send and its Recv, which alone are in the table. It returns
// the receiver's outcome; the sender's is empty.
absl::StatusOr<Outcome> AgreeSend(const GroupView& view, const Table& table,
                                  int from, int to);

}  // namespace muster::collectives
