// A call's inputs, or its outputs, seen as the daemon sees them: one run of
// bytes, with the tensors in row-major order and one after another.
// Thread-compatible.

#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "collectives/tensor/layout.h"
#include "muster/tensor.h"

namespace muster::client {

// `View` is TensorView or Tensor.
template <typename View>
class TensorSpace {
 public:
  void Reserve(size_t count) {
    views_.reserve(count);
    ends_.reserve(count);
  }
  // The view must be valid.
  void Add(const View& view) {
    size_ += view.num_bytes();
    ends_.push_back(size_);
    views_.push_back(view);
  }

  absl::Span<const View> views() const { return views_; }
  int64_t size() const { return size_; }

  // The first byte, if the whole space lies in memory just as it is. Or null.
  const std::byte* contiguous_data() const;

  // Copy a region, which must fit the space, out of it and into it.
  void Read(const collectives::Region& region, std::byte* stream) const;
  void Write(const std::byte* stream, const collectives::Region& region) const;
  // The same for a layout.
  void ReadAll(const collectives::Layout& layout, std::byte* stream) const {
    for (const collectives::Region& region : layout.regions())
      Read(region, std::exchange(stream, stream + region.size()));
  }
  void WriteAll(const std::byte* stream,
                const collectives::Layout& layout) const {
    for (const collectives::Region& region : layout.regions())
      Write(std::exchange(stream, stream + region.size()), region);
  }

 private:
  template <typename CopyRun, typename CopyRegion>
  void Walk(const collectives::Region& region, CopyRun copy_run,
            CopyRegion copy_region) const;

  absl::InlinedVector<View, 1> views_;
  absl::InlinedVector<int64_t, 1> ends_;
  int64_t size_ = 0;
};

template <>
void TensorSpace<TensorView>::Read(const collectives::Region& region,
                                   std::byte* stream) const;
template <>
void TensorSpace<Tensor>::Write(const std::byte* stream,
                                const collectives::Region& region) const;

}  // namespace muster::client
