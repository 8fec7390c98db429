// The memory that a session has shared with its daemon. Tensors own it; this
// only remembers where it is. Thread-compatible.

#ifndef MUSTER_CLIENT_SHARED_BUFFERS_H_
#define MUSTER_CLIENT_SHARED_BUFFERS_H_

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "client/shared_memory.h"

namespace muster::client {

class SharedBuffers {
 public:
  struct Place {
    uint64_t buffer = 0;
    std::shared_ptr<SharedMemory> mapping;
    int64_t offset = 0;
    int64_t size = 0;
  };

  void Add(uint64_t buffer, const std::shared_ptr<SharedMemory>& mapping) {
    by_address_[mapping->data()] = {buffer, mapping};
  }

  // Where the range is, if it lies in one buffer and has its pages to itself.
  // Pages are taken back from a frozen daemon by copying them, which could undo
  // what the program writes beside the range meanwhile.
  std::optional<Place> Find(const std::byte* data, int64_t size) const {
    auto entry = by_address_.upper_bound(data);
    if (entry == by_address_.begin()) return std::nullopt;
    --entry;
    Place place{entry->second.buffer, entry->second.mapping.lock(),
                data - entry->first, size};
    const int64_t end = place.offset + size;
    const int64_t page = getpagesize();
    if (place.mapping == nullptr || end > place.mapping->size() ||
        place.offset % page != 0 ||
        (end % page != 0 && end != place.mapping->size())) {
      return std::nullopt;
    }
    return place;
  }

  // Forgets the buffers that no tensor uses any more, and returns them. Call it
  // before Add, as a new buffer may have an old one's address.
  std::vector<uint64_t> TakeUnused() {
    std::vector<uint64_t> unused;
    std::erase_if(by_address_, [&](const auto& entry) {
      if (!entry.second.mapping.expired()) return false;
      unused.push_back(entry.second.buffer);
      return true;
    });
    return unused;
  }

 private:
  struct Entry {
    uint64_t buffer = 0;
    std::weak_ptr<SharedMemory> mapping;
  };

  std::map<const std::byte*, Entry> by_address_;
};

}  // namespace muster::client

#endif  // MUSTER_CLIENT_SHARED_BUFFERS_H_
