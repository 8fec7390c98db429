#include "collectives/tensor/host_memory.h"

#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <new>

namespace muster::collectives {
namespace {

constexpr size_t kCacheLineBytes = 64;
constexpr size_t kHugePageBytes = size_t{2} << 20;

// From this size glibc maps every block afresh, and the kernel's zeroing of it
// can take as long as the call that fills it.
constexpr size_t kLeastKeptBytes = size_t{32} << 20;
constexpr size_t kMostKeptBytes = size_t{512} << 20;

// The last block of those sizes that was dropped, for a loop's next result.
// Without a lock, which a forked child could inherit held.
std::atomic<void*> kept_block = nullptr;

bool IsWorthKeeping(size_t bytes) {
  return bytes >= kLeastKeptBytes && bytes <= kMostKeptBytes;
}

void KeepBlock(void* block) { std::free(kept_block.exchange(block)); }

void* TakeBlock(size_t bytes) {
  if (bytes >= kLeastKeptBytes) {
    void* const kept = kept_block.exchange(nullptr);
    const size_t room = malloc_usable_size(kept);
    if (room >= bytes && room - bytes <= bytes / 4) return kept;
    std::free(kept);
  }
  if (void* const block = std::malloc(bytes)) return block;
  KeepBlock(nullptr);  // That may be what is missing.
  return std::malloc(bytes);
}

}  // namespace

// It aligns by hand because glibc maps a large aligned_alloc afresh each time,
// where malloc reuses warm pages.
std::shared_ptr<void> AllocateOnHost(size_t bytes) {
  const bool huge = bytes >= 2 * kHugePageBytes;
  const size_t alignment = huge ? kHugePageBytes : kCacheLineBytes;
  size_t space = bytes + alignment;
  void* data = TakeBlock(space);
  if (data == nullptr) return nullptr;
  std::shared_ptr<void> block;
  try {
    block.reset(data, IsWorthKeeping(space) ? KeepBlock : std::free);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
  std::align(alignment, bytes, data, space);
  // Only advice: a kernel without huge pages may refuse it.
  if (huge) madvise(data, bytes, MADV_HUGEPAGE);
  return {block, data};
}

}  // namespace muster::collectives
