// The pure function at the heart of the roll call. Every worker applies it to
// the same table, so all reach the same answer without another word.

#ifndef MUSTER_COLLECTIVES_AGREEMENT_H_
#define MUSTER_COLLECTIVES_AGREEMENT_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/descriptor.h"
#include "collectives/roster.h"

namespace muster::collectives {

// What a call yields, apart from the bytes of its outputs.
struct Outcome {
  Specs outputs;
  // Of a gather: each rank's length along the axis, for one tensor after
  // another.
  std::vector<int64_t> lengths;
  // Of a commit: whether every replica voted for it.
  bool verdict = false;
};

// The outcome, or else one error that names the ranks and fields at fault. It
// looks for bad arguments, then for disagreement, then for outputs that cannot
// hold the result.
absl::StatusOr<Outcome> Agree(const Roster& roster, const Instance& instance,
                              const Table& table);

}  // namespace muster::collectives

#endif  // MUSTER_COLLECTIVES_AGREEMENT_H_
