#include "client/tensor_space.h"

#include <algorithm>

#include "absl/status/statusor.h"
#include "client/footprint.h"
#include "collectives/strided_copy.h"

namespace muster::client {
namespace {

using collectives::Region;

// The memory that a call's outputs span.
class Footprints {
 public:
  explicit Footprints(absl::Span<const Tensor> outputs) {
    ranges_.reserve(outputs.size());
    for (const Tensor& output : outputs) {
      if (output.num_elements() == 0) continue;
      const auto [begin, end] = collectives::AddressRange(output);
      ranges_.push_back({begin, end, output.contiguous()});
    }
    std::sort(ranges_.begin(), ranges_.end(),
              [](const Range& a, const Range& b) { return a.begin < b.begin; });
    // Views with gaps may interleave, as a matrix's columns do. Those are
    // merged, which leaves the ranges apart and in order.
    size_t kept = 0;
    uintptr_t solid_end = 0;
    for (const Range range : ranges_) {
      if (range.solid) {
        collide_ |= range.begin < solid_end;
        solid_end = std::max(solid_end, range.end);
      }
      if (kept > 0 && range.begin < ranges_[kept - 1].end) {
        ranges_[kept - 1].end = std::max(ranges_[kept - 1].end, range.end);
        interleave_ = true;
      } else {
        ranges_[kept++] = range;
      }
    }
    ranges_.resize(kept);
  }

  // Whether two outputs surely share a byte, and whether they might.
  bool collide() const { return collide_; }
  bool interleave() const { return interleave_; }

  bool Touch(const TensorView& view) const {
    if (ranges_.empty() || view.num_elements() == 0) return false;
    const std::pair range = collectives::AddressRange(view);
    const auto next = std::partition_point(
        ranges_.begin(), ranges_.end(),
        [&](const Range& other) { return other.end <= range.first; });
    return next != ranges_.end() && next->begin < range.second;
  }

 private:
  struct Range {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    bool solid = false;
  };

  absl::InlinedVector<Range, 1> ranges_;
  bool collide_ = false;
  bool interleave_ = false;
};

}  // namespace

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

bool MayOverlap(absl::Span<const TensorView> inputs,
                absl::Span<const Tensor> outputs) {
  const Footprints footprints(outputs);
  return std::any_of(
      inputs.begin(), inputs.end(),
      [&](const TensorView& input) { return footprints.Touch(input); });
}

absl::Status Arrange(absl::Span<const TensorView> inputs,
                     absl::Span<const Tensor> outputs, bool elementwise,
                     TensorSpace<TensorView>& input_space,
                     TensorSpace<Tensor>& output_space,
                     std::vector<size_t>& overwritten) {
  input_space.Reserve(inputs.size());
  output_space.Reserve(outputs.size());
  for (const Tensor& output : outputs) {
    if (!output.status().ok()) return output.status();
    if (collectives::MayOverlapItself(output)) {
      return absl::InvalidArgumentError(
          "the output's strides make its elements overlap");
    }
    output_space.Add(output);
  }
  const Footprints footprints(outputs);
  if (footprints.collide()) {
    return absl::InvalidArgumentError("two outputs share memory");
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool in_place = elementwise && !footprints.interleave() &&
                          i < outputs.size() &&
                          IsSameView(inputs[i], outputs[i]);
    const bool is_safe = in_place || !footprints.Touch(inputs[i]);
    if (is_safe || inputs[i].gpu()) {
      if (!is_safe) overwritten.push_back(i);
      input_space.Add(inputs[i]);
      continue;
    }
    absl::StatusOr<Tensor> copy = Tensor::CopyOf(inputs[i]);
    if (!copy.ok()) return copy.status();
    input_space.Add(*copy);
  }
  return absl::OkStatus();
}

}  // namespace muster::client
