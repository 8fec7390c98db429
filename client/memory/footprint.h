// The bytes of memory that some tensors occupy, exactly: the gaps of a strided
// view are not part of it. It holds no tensor, and is immutable.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "muster/tensor.h"

namespace muster::client {

// Whether both have the same elements at the same addresses.
bool IsSameView(const TensorView& a, const TensorView& b);
bool AreSameViews(absl::Span<const TensorView> a, absl::Span<const Tensor> b);

class Footprint {
 public:
  Footprint() = default;
  // The views must be valid. `View` is TensorView or Tensor.
  template <typename View>
  explicit Footprint(absl::Span<const View> views);

  bool empty() const { return extents_.empty(); }
  // It has one part for each different view that has bytes, and that lies
  // within the addresses [begin, end).
  size_t parts() const { return extents_.size(); }
  uintptr_t begin(size_t part) const { return extents_[part].begin; }
  uintptr_t end(size_t part) const { return extents_[part].end; }
  // A part's longest stride, or 0 if it has no gaps.
  uint64_t PeriodOf(size_t part) const;
  // Modulo `period`, its addresses are within this many bytes from its first.
  uint64_t WidthIn(uint64_t period, size_t part) const {
    return WidthIn(period, extents_[part]);
  }

  // For each view, the index of the first that is the same one and has bytes,
  // or else its own. Empty if no view repeats another.
  const std::vector<int>& aliases() const { return aliases_; }
  // Two views that share a byte and are not the same, the earlier first.
  std::optional<std::pair<int, int>> FindCollision() const;

  // Whether the two share a byte. Views whose strides are contrived to make
  // that too hard to decide are taken to.
  bool Meets(const Footprint& other) const;
  bool Meets(size_t part, const Footprint& other, size_t other_part) const {
    return Meet(extents_[part], other, other.extents_[other_part]);
  }

 private:
  // Adds to an address any multiple of `stride` from 0 to `last`.
  struct Step {
    uint64_t stride = 0;
    uint64_t last = 0;
  };

  // One view. Its bytes are `begin` plus a multiple of each of its steps, which
  // come shortest first. A view without gaps has none, and fills its range.
  struct Extent {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    uintptr_t reach = 0;  // The last end of this extent and those before it.
    int index = 0;
    uint32_t first_step = 0;
    uint32_t steps = 0;
  };

  void Add(const TensorView& view, int index);
  absl::Span<const Step> StepsOf(const Extent& extent) const {
    return absl::MakeConstSpan(steps_).subspan(extent.first_step, extent.steps);
  }
  uint64_t WidthIn(uint64_t period, const Extent& extent) const;
  // Of extents whose ranges overlap, directly or by way of others.
  std::optional<std::pair<int, int>> FindCollision(
      absl::Span<const Extent> cluster) const;
  // `mine` is an extent of this footprint, and `theirs` one of `other`.
  bool Meet(const Extent& mine, const Footprint& other,
            const Extent& theirs) const;
  // Whether multiples of the steps, which come longest first, add up to `sum`.
  static bool AddUpTo(absl::Span<const Step> steps, uint64_t sum, int& budget);

  absl::InlinedVector<Extent, 1> extents_;  // By `begin`, and without repeats.
  std::vector<Step> steps_;
  std::vector<int> aliases_;
};

}  // namespace muster::client
