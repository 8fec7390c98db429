// Reduces operands where they lie, in the one order that the bits depend on:
// each worker's ranks from left to right, and then the workers likewise.

#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "collectives/base/bytes.h"
#include "collectives/kernels/kernels.h"
#include "collectives/tensor/layout.h"

namespace muster::collectives {

struct Operand {
  int worker = 0;
  // Whether the bytes are accumulators, or else inputs.
  bool widened = false;
  Bytes bytes;
};

using Operands = absl::InlinedVector<Operand, 4>;

// Writes `count` accumulators. The operands come in worker order.
void FoldPartial(const Kernel& kernel, absl::Span<const Operand> operands,
                 int64_t count, std::byte* partial);

// Writes `count` results to each of `outputs`, which costs less than copies do.
// The operands cover all the group's `replicas`. An output may be an operand's
// own memory.
void FoldFinal(const Kernel& kernel, absl::Span<const Operand> operands,
               int64_t count, int replicas,
               absl::Span<std::byte* const> outputs);

// The same into the layout `to` of each of `spaces`.
void FoldInto(const Kernel& kernel, absl::Span<const Operand> operands,
              int replicas, const Layout& to,
              absl::Span<std::byte* const> spaces);

}  // namespace muster::collectives
