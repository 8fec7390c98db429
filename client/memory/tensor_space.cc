#include "client/memory/tensor_space.h"

#include <algorithm>

#include "collectives/tensor/strided_copy.h"

namespace muster::client {

using collectives::Region;

template <typename View>
const std::byte* TensorSpace<View>::contiguous_data() const {
  const std::byte* first = nullptr;
  const std::byte* next = nullptr;
  for (const View& view : views_) {
    if (view.num_elements() == 0) continue;
    if (!view.contiguous() || (first != nullptr && view.data() != next)) {
      return nullptr;
    }
    if (first == nullptr) first = view.data();
    next = view.data() + view.num_bytes();
  }
  return first;
}

// Calls copy_region(view, offset in it) if the region lies within one
// contiguous tensor. Otherwise calls copy_run(view, offset in it, offset in the
// stream, size) for each part of each run that lies within one tensor.
template <typename View>
template <typename CopyRun, typename CopyRegion>
void TensorSpace<View>::Walk(const Region& region, CopyRun copy_run,
                             CopyRegion copy_region) const {
  if (region.size() == 0) return;
  size_t index = std::upper_bound(ends_.begin(), ends_.end(), region.offset) -
                 ends_.begin();
  const auto start = [&] { return ends_[index] - views_[index].num_bytes(); };
  if (views_[index].contiguous() && region.FitsIn(ends_[index])) {
    copy_region(views_[index], region.offset - start());
    return;
  }
  int64_t streamed = 0;
  for (int64_t run = 0; run < region.count; ++run) {
    int64_t at = region.offset + run * region.stride;
    for (const int64_t end = at + region.run; at < end;) {
      while (ends_[index] <= at) ++index;
      const int64_t size = std::min(end, ends_[index]) - at;
      copy_run(views_[index], at - start(), streamed,
               static_cast<size_t>(size));
      at += size;
      streamed += size;
    }
  }
}

template <>
void TensorSpace<TensorView>::Read(const Region& region,
                                   std::byte* stream) const {
  Walk(
      region,
      [&](const TensorView& view, int64_t offset, int64_t at, size_t size) {
        collectives::Pack(view, offset, {stream + at, size});
      },
      [&](const TensorView& view, int64_t offset) {
        collectives::CopyRuns(view.data() + offset, region.stride, stream,
                              region.run, region.run, region.count);
      });
}

template <>
void TensorSpace<Tensor>::Write(const std::byte* stream,
                                const Region& region) const {
  Walk(
      region,
      [&](const Tensor& view, int64_t offset, int64_t at, size_t size) {
        collectives::Unpack({stream + at, size}, offset, view);
      },
      [&](const Tensor& view, int64_t offset) {
        collectives::CopyRuns(stream, region.run, view.mutable_data() + offset,
                              region.stride, region.run, region.count);
      });
}

template const std::byte* TensorSpace<TensorView>::contiguous_data() const;
template const std::byte* TensorSpace<Tensor>::contiguous_data() const;

}  // namespace muster::client
