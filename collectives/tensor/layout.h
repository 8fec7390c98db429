// Where a stream of bytes lies within a call's input or output.
//
// A call's input is its tensors in row-major order, one after another, and so
// is its output. A layout picks bytes out of that space. One rank's part of a
// gather on an inner axis is a single region of many runs, so such a gather is
// strided copies and never a transpose.

#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "collectives/base/bytes.h"

namespace muster::collectives {

// `count` runs of `run` bytes, the first at `offset` and each next one `stride`
// bytes further on.
struct Region {
  int64_t offset = 0;
  int64_t run = 0;
  int64_t count = 1;
  int64_t stride = 0;

  int64_t size() const { return run * count; }
  // Whether the region makes sense and ends within `limit` bytes.
  bool FitsIn(int64_t limit) const;
  bool operator==(const Region&) const = default;
};

class Layout {
 public:
  Layout() = default;
  Layout(int64_t offset, int64_t size) { Append({offset, size}); }

  // Drops an empty region, and merges runs that touch.
  void Append(Region region);

  absl::Span<const Region> regions() const { return regions_; }
  int64_t size() const { return size_; }
  bool contiguous() const {
    return regions_.size() == 1 && regions_.front().count == 1;
  }

  // The layout of the stream's bytes [begin, end), cut short at size().
  Layout Slice(int64_t begin, int64_t end) const;

  // Copies the stream out of `space`, or into it unless it lies there already.
  void Collect(const std::byte* space, std::byte* stream) const;
  void Spread(const Bytes& stream, std::byte* space) const;
  // The stream, copied only if it is not contiguous in `space`, which must be
  // in one piece.
  Bytes Extract(const Bytes& space) const;

 private:
  absl::InlinedVector<Region, 1> regions_;
  int64_t size_ = 0;
};

}  // namespace muster::collectives
