// A copy first simplifies the view to runs of adjacent bytes, repeated along as
// few axes as possible. It then cuts the requested range of the packed form
// into boxes (whole sub-arrays, of which there are at most two per axis), and
// is free to walk each box in the order that suits the caches.

#include "collectives/tensor/strided_copy.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "absl/container/inlined_vector.h"
#include "muster/dtype.h"

namespace muster::collectives {
namespace {

// Runs of a cache line or more waste little memory traffic in any order.
constexpr int64_t kLongRunBytes = 64;
// Fewer runs than this do not repay a call to CopyRuns.
constexpr int64_t kShortAxis = 8;
// Half of a small level-1 cache.
constexpr int64_t kTileBytes = 16384;

struct Axis {
  int64_t size;
  int64_t from_stride;
  int64_t to_stride;
};
using Axes = absl::InlinedVector<Axis, 4>;

// Copies runs of exactly kBytes or, with kAndMore, of up to twice that, as two
// overlapping moves. A memcpy of constant size is a single instruction.
template <int64_t kBytes, bool kAndMore>
void CopyShortRuns(const std::byte* from, std::byte* to, Axis axis,
                   int64_t run_bytes) {
  const int64_t rest = run_bytes - kBytes;
#pragma GCC unroll 4
  for (int64_t i = 0; i < axis.size; ++i) {
    const std::byte* source = from + i * axis.from_stride;
    std::byte* target = to + i * axis.to_stride;
    std::memcpy(target, source, kBytes);
    if constexpr (kAndMore) std::memcpy(target + rest, source + rest, kBytes);
  }
}

template <int64_t kBytes>
void CopyRunsOfAtLeast(const std::byte* from, std::byte* to, Axis axis,
                       int64_t run_bytes) {
  if (run_bytes == kBytes) {
    CopyShortRuns<kBytes, false>(from, to, axis, run_bytes);
  } else {
    CopyShortRuns<kBytes, true>(from, to, axis, run_bytes);
  }
}

// Copies a plane row by row, but in strips of `width` runs along `inner`.
void CopyStrips(const std::byte* from, std::byte* to, Axis outer, Axis inner,
                int64_t run_bytes, int64_t width) {
  for (int64_t i = 0; i < inner.size; i += width) {
    for (int64_t o = 0; o < outer.size; ++o) {
      CopyRuns(from + o * outer.from_stride + i * inner.from_stride,
               inner.from_stride,
               to + o * outer.to_stride + i * inner.to_stride, inner.to_stride,
               run_bytes, std::min(width, inner.size - i));
    }
  }
}

// Copies a plane that is best read along one axis and written along the other.
// Each tile passes through a buffer, since in place its rows may be a power of
// two apart and evict each other from the cache.
void CopyTiles(const std::byte* from, std::byte* to, Axis read, Axis write,
               int64_t run_bytes) {
  alignas(64) std::array<std::byte, kTileBytes> tile;
  int64_t side = 128;
  while (side * side * run_bytes > kTileBytes) side /= 2;
  const int64_t row_bytes = side * run_bytes;
  for (int64_t r = 0; r < read.size; r += side) {
    const int64_t columns = std::min(side, read.size - r);
    for (int64_t w = 0; w < write.size; w += side) {
      const int64_t rows = std::min(side, write.size - w);
      CopyStrips(from + r * read.from_stride + w * write.from_stride,
                 tile.data(), {rows, write.from_stride, row_bytes},
                 {columns, read.from_stride, run_bytes}, run_bytes, side);
      CopyStrips(tile.data(), to + r * read.to_stride + w * write.to_stride,
                 {columns, run_bytes, read.to_stride},
                 {rows, row_bytes, write.to_stride}, run_bytes, side);
    }
  }
}

void CopyPlane(const std::byte* from, std::byte* to, Axis outer, Axis inner,
               int64_t run_bytes) {
  constexpr int64_t kStripRuns = 256;
  const bool short_runs = run_bytes < kLongRunBytes;
  const bool read_outer =
      std::abs(outer.from_stride) < std::abs(inner.from_stride);
  const bool write_outer =
      std::abs(outer.to_stride) < std::abs(inner.to_stride);
  if (!short_runs ||
      (inner.size >= kShortAxis && !read_outer && !write_outer)) {
    CopyStrips(from, to, outer, inner, run_bytes, inner.size);
  } else if (std::min(outer.size, inner.size) < kShortAxis) {
    if (outer.size > inner.size) std::swap(outer, inner);
    CopyStrips(from, to, outer, inner, run_bytes, kStripRuns);
  } else if (read_outer) {
    CopyTiles(from, to, /*read=*/outer, /*write=*/inner, run_bytes);
  } else {
    CopyTiles(from, to, /*read=*/inner, /*write=*/outer, run_bytes);
  }
}

// Copies the plane of the last two axes at every index of the others.
void CopyPlanes(const std::byte* from, std::byte* to,
                absl::Span<const Axis> axes, int64_t run_bytes) {
  const Axis& axis = axes[0];
  if (axes.size() == 1) {
    CopyRuns(from, axis.from_stride, to, axis.to_stride, run_bytes, axis.size);
  } else if (axes.size() == 2) {
    CopyPlane(from, to, axis, axes[1], run_bytes);
  } else {
    for (int64_t i = 0; i < axis.size; ++i) {
      CopyPlanes(from + i * axis.from_stride, to + i * axis.to_stride,
                 axes.subspan(1), run_bytes);
    }
  }
}

// One call of Pack or Unpack on a view that is not contiguous.
class RangeCopy {
 public:
  enum class Direction : uint8_t { kPack, kUnpack };

  RangeCopy(const TensorView& view, Direction direction)
      : packing_(direction == Direction::kPack),
        run_bytes_(SizeOf(view.dtype())) {
    int64_t packed_stride = run_bytes_;
    for (size_t i = view.shape().size(); i-- > 0;) {
      const int64_t size = view.shape()[i];
      const int64_t stride = view.strides()[i];
      if (size == 1) continue;
      if (dimensions_.empty() && stride == run_bytes_) {
        run_bytes_ *= size;
      } else if (!dimensions_.empty() &&
                 Continues(dimensions_.back(), stride)) {
        dimensions_.back().size *= size;
      } else {
        dimensions_.push_back({size, stride, packed_stride});
      }
      packed_stride *= size;
    }
    std::reverse(dimensions_.begin(), dimensions_.end());
  }

  // Copies the packed bytes [begin, end) of a sub-array that spans the
  // dimensions from `depth` on. The pointer on the view's side addresses the
  // sub-array's first element, and that on the packed side the byte `begin`.
  void Copy(const std::byte* from, std::byte* to, int64_t begin, int64_t end,
            size_t depth = 0) const {
    if (depth == dimensions_.size()) {
      std::memcpy(packing_ ? to : to + begin, packing_ ? from + begin : from,
                  static_cast<size_t>(end - begin));
      return;
    }
    const Dimension& dimension = dimensions_[depth];
    const int64_t slice_bytes = dimension.packed_stride;
    for (int64_t at = begin; at < end;) {
      const int64_t view_offset = at / slice_bytes * dimension.stride;
      const std::byte* source = from + (packing_ ? view_offset : at - begin);
      std::byte* target = to + (packing_ ? at - begin : view_offset);
      const int64_t within = at % slice_bytes;
      if (within == 0 && end - at >= slice_bytes) {
        const int64_t slices = (end - at) / slice_bytes;
        CopyBox(source, target, depth, slices);
        at += slices * slice_bytes;
      } else {
        const int64_t bytes = std::min(slice_bytes - within, end - at);
        Copy(source, target, within, within + bytes, depth + 1);
        at += bytes;
      }
    }
  }

 private:
  struct Dimension {
    int64_t size;
    int64_t stride;
    int64_t packed_stride;
  };

  // Whether a step of `stride` lands just where `inner` would have gone on.
  static bool Continues(const Dimension& inner, int64_t stride) {
    int64_t next = 0;
    return !__builtin_mul_overflow(inner.size, inner.stride, &next) &&
           next == stride;
  }

  // Copies `slices` whole slices of the dimension at `depth`.
  void CopyBox(const std::byte* from, std::byte* to, size_t depth,
               int64_t slices) const {
    Axes axes;
    for (const Dimension& d : absl::MakeSpan(dimensions_).subspan(depth)) {
      axes.push_back(packing_ ? Axis{d.size, d.stride, d.packed_stride}
                              : Axis{d.size, d.packed_stride, d.stride});
    }
    axes[0].size = slices;
    // The last axis is the packed side's densest. The others go by their
    // density in the view, so that each plane uses whole cache lines of both.
    std::sort(axes.begin(), axes.end() - 1, [&](const Axis& a, const Axis& b) {
      return packing_ ? std::abs(a.from_stride) > std::abs(b.from_stride)
                      : std::abs(a.to_stride) > std::abs(b.to_stride);
    });
    CopyPlanes(from, to, axes, run_bytes_);
  }

  bool packing_;
  int64_t run_bytes_;
  // Outermost first.
  absl::InlinedVector<Dimension, 4> dimensions_;
};

}  // namespace

void CopyRuns(const std::byte* from, int64_t from_stride, std::byte* to,
              int64_t to_stride, int64_t run_bytes, int64_t count) {
  if (run_bytes == 0 || count == 0) return;
  const Axis axis = {count, from_stride, to_stride};
  if (from_stride == run_bytes && to_stride == run_bytes) {
    std::memcpy(to, from, static_cast<size_t>(run_bytes * count));
  } else if (run_bytes > 32) {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_stride, from + i * from_stride,
                  static_cast<size_t>(run_bytes));
    }
  } else if (run_bytes >= 16) {
    CopyRunsOfAtLeast<16>(from, to, axis, run_bytes);
  } else if (run_bytes >= 8) {
    CopyRunsOfAtLeast<8>(from, to, axis, run_bytes);
  } else if (run_bytes >= 4) {
    CopyRunsOfAtLeast<4>(from, to, axis, run_bytes);
  } else if (run_bytes >= 2) {
    CopyRunsOfAtLeast<2>(from, to, axis, run_bytes);
  } else {
    CopyShortRuns<1, false>(from, to, axis, run_bytes);
  }
}

void Pack(const TensorView& source, int64_t offset,
          absl::Span<std::byte> packed) {
  if (packed.empty()) return;
  if (source.contiguous()) {
    std::memcpy(packed.data(), source.data() + offset, packed.size());
    return;
  }
  RangeCopy(source, RangeCopy::Direction::kPack)
      .Copy(source.data(), packed.data(), offset,
            offset + static_cast<int64_t>(packed.size()));
}

void Unpack(absl::Span<const std::byte> packed, int64_t offset,
            const Tensor& target) {
  if (packed.empty()) return;
  if (target.contiguous()) {
    std::memcpy(target.mutable_data() + offset, packed.data(), packed.size());
    return;
  }
  RangeCopy(target, RangeCopy::Direction::kUnpack)
      .Copy(packed.data(), target.mutable_data(), offset,
            offset + static_cast<int64_t>(packed.size()));
}

std::pair<uintptr_t, uintptr_t> AddressRange(const TensorView& view) {
  auto begin = reinterpret_cast<uintptr_t>(view.data());
  uintptr_t end = begin + static_cast<uintptr_t>(SizeOf(view.dtype()));
  for (size_t i = 0; i < view.shape().size(); ++i) {
    const int64_t reach = view.strides()[i] * (view.shape()[i] - 1);
    (reach < 0 ? begin : end) += static_cast<uintptr_t>(reach);
  }
  return {begin, end};
}

bool MayOverlapItself(const TensorView& view) {
  if (view.contiguous()) return false;
  absl::InlinedVector<std::pair<int64_t, int64_t>, 4> steps_and_sizes;
  for (size_t i = 0; i < view.shape().size(); ++i) {
    if (view.shape()[i] == 1) continue;
    steps_and_sizes.emplace_back(std::abs(view.strides()[i]), view.shape()[i]);
  }
  // Elements are apart if each step clears all that the shorter steps span.
  std::sort(steps_and_sizes.begin(), steps_and_sizes.end());
  int64_t span = SizeOf(view.dtype());
  for (const auto& [step, size] : steps_and_sizes) {
    if (step < span) return true;
    span += step * (size - 1);
  }
  return false;
}

}  // namespace muster::collectives
