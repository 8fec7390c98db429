// Copies between a strided tensor and its packed form: the bytes that the same
// values would occupy in a contiguous row-major tensor.
//
// A range of the packed form may start and end inside an element. The views
// must be valid and the ranges must lie within them.

#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/types/span.h"
#include "muster/tensor.h"

namespace muster::collectives {

// Fills `packed` with the packed bytes of `source` from `offset` on.
void Pack(const TensorView& source, int64_t offset,
          absl::Span<std::byte> packed);

// The reverse. No byte outside the view is written.
void Unpack(absl::Span<const std::byte> packed, int64_t offset,
            const Tensor& target);

// Copies `count` runs of `run_bytes` each, the i-th from `from + i *
// from_stride` to `to + i * to_stride`. No byte is both read and written.
void CopyRuns(const std::byte* from, int64_t from_stride, std::byte* to,
              int64_t to_stride, int64_t run_bytes, int64_t count);

// The addresses [first, second) that a non-empty view spans.
std::pair<uintptr_t, uintptr_t> AddressRange(const TensorView& view);

// Whether two elements of `view` may share a byte, as under a stride of zero.
// Never true for a view made by slicing, stepping, reversing or transposing.
bool MayOverlapItself(const TensorView& view);

}  // namespace muster::collectives
