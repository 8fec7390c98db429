// The arithmetic of reductions, on contiguous memory of any alignment.
//
// A reduction widens its inputs to an accumulator type, combines accumulators
// in pairs, and finishes the last one into the output type. An element's bits
// depend on its operands and their order alone: never on its position, the
// count, the alignment or the processor's vector width. To that end, every NaN
// that `combine` or `finish` writes is the positive quiet NaN without a
// payload, and min and max order -0 before +0.
//
// Integers wrap. Any bool byte but zero is true, and `combine` writes 0 or 1.
//
// Everything here is thread-safe.

#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "muster/dtype.h"

namespace muster::collectives {

struct Kernel {
  DType input;
  // float32 for the 16-bit floats, float64 for a mean of integers or bool, and
  // otherwise the input's type.
  DType accumulator;
  // float64 for a mean of integers or bool, and otherwise the input's type.
  DType output;

  // Converts `count` inputs. Null when the accumulator is the input's type.
  void (*widen)(const std::byte* inputs, std::byte* accumulators,
                int64_t count);

  // result[i] = left[i] op right[i], on accumulators. So is `mirror`, unless it
  // is null. Each may be either operand itself, but may not overlap one
  // otherwise.
  void (*combine)(const std::byte* left, const std::byte* right,
                  std::byte* result, std::byte* mirror, int64_t count);

  // Divides a mean by `replicas`, and rounds to the output's type, to nearest
  // even. Null when there is neither to do. The buffers do not overlap.
  void (*finish)(const std::byte* accumulators, std::byte* outputs,
                 int64_t count, int64_t replicas);
};

// The kernel for this processor, or null where `op` has no meaning for `dtype`:
// and, or and xor of floats, those, min and max of complex numbers, and any of
// float8.
const Kernel* FindKernel(DType dtype, ReduceOp op);

// INVALID_ARGUMENT where there is no kernel.
absl::Status CheckReduction(DType dtype, ReduceOp op);

}  // namespace muster::collectives
