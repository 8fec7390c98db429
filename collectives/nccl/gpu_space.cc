#include "collectives/nccl/gpu_space.h"

#include <algorithm>
#include <utility>

#include "collectives/base/status_macros.h"

namespace muster::collectives {

void GpuSpace::Append(Address address, int64_t size, Address allocation) {
  if (size == 0) return;
  if (std::exchange(last_allocation_, allocation) != allocation ||
      limits_.back() != address) {
    ends_.push_back(this->size());
    limits_.push_back(address);
  }
  ends_.back() += size;
  limits_.back() += size;
}

size_t GpuSpace::PieceAt(int64_t offset) const {
  return std::upper_bound(ends_.begin(), ends_.end(), offset) - ends_.begin();
}

std::optional<Address> GpuSpace::Find(const Layout& layout) const {
  if (!layout.contiguous()) return std::nullopt;
  const Region& region = layout.regions().front();
  const size_t piece = PieceAt(region.offset);
  if (!region.FitsIn(ends_[piece])) return std::nullopt;
  return AddressAt(piece, region.offset);
}

void GpuSpace::Collect(const Layout& layout, Address stream,
                       std::vector<GpuCopy>& copies) const {
  for (const Region& region : layout.regions()) {
    size_t piece = PieceAt(region.offset);
    if (region.FitsIn(ends_[piece])) {
      copies.push_back({AddressAt(piece, region.offset), stream, region.run,
                        region.count, region.stride, region.run});
      stream += region.size();
      continue;
    }
    for (int64_t run = 0; run < region.count; ++run) {
      int64_t at = region.offset + run * region.stride;
      for (const int64_t end = at + region.run; at < end;) {
        piece = PieceAt(at);
        const int64_t size = std::min(end, ends_[piece]) - at;
        copies.push_back({AddressAt(piece, at), stream, size});
        at += size;
        stream += size;
      }
    }
  }
}

void GpuSpace::Spread(Address stream, const Layout& layout,
                      std::vector<GpuCopy>& copies) const {
  const size_t first = copies.size();
  Collect(layout, stream, copies);
  for (GpuCopy& copy : absl::MakeSpan(copies).subspan(first)) {
    std::swap(copy.from, copy.to);
    std::swap(copy.from_stride, copy.to_stride);
  }
}

absl::Status EnqueueAll(const Cuda& cuda, absl::Span<const GpuCopy> copies,
                        Gpu on) {
  for (const GpuCopy& copy : copies) {
    MUSTER_RETURN_IF_ERROR(cuda.Copy(copy, on));
  }
  return absl::OkStatus();
}

}  // namespace muster::collectives
