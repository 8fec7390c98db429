// A call's input or output on a GPU: one run of bytes, as in layout.h, that may
// lie in several pieces of memory. Thread-compatible.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "collectives/cuda/cuda_library.h"
#include "collectives/tensor/layout.h"

namespace muster::collectives {

class GpuSpace {
 public:
  // No copy may span two allocations, even if they touch.
  void Append(Address address, int64_t size, Address allocation);
  int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }

  // These take layouts that fit the space.

  // Where the layout's bytes are, if they follow each other in memory.
  std::optional<Address> Find(const Layout& layout) const;
  // Add the copies that put those bytes at `stream`, or take them from there.
  void Collect(const Layout& layout, Address stream,
               std::vector<GpuCopy>& copies) const;
  void Spread(Address stream, const Layout& layout,
              std::vector<GpuCopy>& copies) const;

 private:
  size_t PieceAt(int64_t offset) const;
  Address AddressAt(size_t piece, int64_t offset) const {
    return limits_[piece] - (ends_[piece] - offset);
  }

  // Where each piece ends, in the space and in memory.
  std::vector<int64_t> ends_;
  std::vector<Address> limits_;
  Address last_allocation_ = 0;
};

// One replica's tensors in one call.
struct GpuTensors {
  GpuSpace input;
  GpuSpace output;
  // Keeps both allocated.
  std::vector<std::shared_ptr<const void>> owners;
};

// Puts the copies on the stream of `on`.
absl::Status EnqueueAll(const Cuda& cuda, absl::Span<const GpuCopy> copies,
                        Gpu on);

}  // namespace muster::collectives
