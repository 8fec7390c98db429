// Plans: an agreed call restated as blocks of bytes to move or reduce. From
// here on nothing knows of shapes, axes or which collective was called.

#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "collectives/agreement/agreement.h"
#include "collectives/agreement/descriptor.h"
#include "collectives/agreement/group_view.h"
#include "collectives/kernels/kernels.h"
#include "collectives/plan/schedule.h"
#include "collectives/tensor/layout.h"

namespace muster::collectives {

struct Block {
  // How many of these ranks, which are in rising order, it is reduced from.
  int CountOperands(absl::Span<const int> ranks) const {
    return static_cast<int>(std::ranges::lower_bound(ranks, operands) -
                            ranks.begin());
  }

  // The rank whose input holds the block, or kAll if it is reduced.
  int source = kAll;
  Layout from;
  // The rank whose output takes it, or kAll.
  int target = kAll;
  Layout to;
  // How many of the pass's units travel. Past the layouts they are padding.
  int64_t length = 0;
  // The worker at which it is reduced, or through which it is relayed.
  int home = 0;
  // If it is reduced: from the ranks below this. With none, it is the identity.
  int operands = 0;
};

// Blocks that are treated alike. A list takes one pass for each dtype that it
// reduces, however many tensors it holds.
struct Pass {
  // Null if the pass only moves data. Its unit is then the byte, and otherwise
  // the element.
  const Kernel* kernel = nullptr;
  bool ring = false;
  // If set, float32 travels as this kernel's 16-bit type.
  const Kernel* codec = nullptr;
  std::vector<Block> blocks;
  ReduceOp op = ReduceOp::kSum;

  // Bytes per unit.
  int64_t input_unit() const { return kernel ? SizeOf(kernel->input) : 1; }
  int64_t partial_unit() const {
    return kernel ? SizeOf(kernel->accumulator) : 1;
  }
  int64_t output_unit() const { return kernel ? SizeOf(kernel->output) : 1; }
};

// Never holds an empty block or pass.
using Plan = absl::InlinedVector<Pass, 1>;

// The plan for a table that Agree has accepted.
Plan MakePlan(const GroupView& view, const Table& table,
              const Agreement& agreement);

// The plan for a Send of `bytes`, of which there are some.
Plan MakeSendPlan(const GroupView& view, int from, int to, int64_t bytes);

Schedule ScheduleOf(const GroupView& view, const Pass& pass);

}  // namespace muster::collectives
