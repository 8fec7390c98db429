#include "client/os/shared_memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "cluster/spec/stall_clock.h"
#include "collectives/base/mutex.h"

namespace muster::client {
namespace {

constexpr absl::Duration kCopyLifetime = absl::Seconds(1);
constexpr int64_t kComparedBytes = int64_t{2} << 20;

}  // namespace

struct SharedMemory::Registry {
  Mutex mutex;  // Held across fork.
  std::set<SharedMemory*> shared ABSL_GUARDED_BY(mutex);
  absl::Time copies_expire ABSL_GUARDED_BY(mutex) = absl::InfiniteFuture();
};

SharedMemory::Registry& SharedMemory::GetRegistry() {
  // Never destroyed: a tensor may outlive the other statics.
  static Registry& registry = *[] {
    pthread_atfork(
        []() ABSL_NO_THREAD_SAFETY_ANALYSIS {
          GetRegistry().mutex.Lock();
          for (SharedMemory* memory : GetRegistry().shared)
            memory->UpdateCopy();
        },
        []() ABSL_NO_THREAD_SAFETY_ANALYSIS {
          GetRegistry().copies_expire = cluster::MonotonicNow() + kCopyLifetime;
          GetRegistry().mutex.Unlock();
        },
        []() ABSL_NO_THREAD_SAFETY_ANALYSIS {
          for (SharedMemory* memory : GetRegistry().shared) memory->AdoptCopy();
          GetRegistry().shared.clear();
          GetRegistry().mutex.Unlock();
        });
    return new Registry;
  }();
  return registry;
}

std::shared_ptr<SharedMemory> SharedMemory::Map(int fd, int64_t size) {
  std::shared_ptr<SharedMemory> memory(new SharedMemory(fd, size));
  if (memory->data() == nullptr) return nullptr;
  const MutexLock lock(GetRegistry().mutex);
  GetRegistry().shared.insert(memory.get());
  return memory;
}

SharedMemory::~SharedMemory() {
  const MutexLock lock(GetRegistry().mutex);
  GetRegistry().shared.erase(this);
  DropCopy();
}

void SharedMemory::DropOldCopies() {
  Registry& registry = GetRegistry();
  const MutexLock lock(registry.mutex);
  if (cluster::MonotonicNow() < registry.copies_expire) return;
  registry.copies_expire = absl::InfiniteFuture();
  for (SharedMemory* memory : registry.shared) memory->DropCopy();
}

// What is not written stays shared with the earlier children.
void SharedMemory::UpdateCopy() {
  if (copy_ == nullptr) {
    void* copy = mmap(nullptr, size(), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) return;
    madvise(copy, size(), MADV_HUGEPAGE);
    copy_ = static_cast<std::byte*>(copy);
  }
  for (int64_t offset = 0; offset < size(); offset += kComparedBytes) {
    const int64_t bytes = std::min(kComparedBytes, size() - offset);
    if (std::memcmp(copy_ + offset, data() + offset, bytes) != 0)
      std::memcpy(copy_ + offset, data() + offset, bytes);
  }
}

// Without memory for a copy, a child that touches the tensor ends with SIGSEGV.
void SharedMemory::AdoptCopy() {
  std::byte* const copy = std::exchange(copy_, nullptr);
  if (copy == nullptr ||
      mremap(copy, size(), size(), MREMAP_MAYMOVE | MREMAP_FIXED, data()) ==
          MAP_FAILED) {
    mprotect(data(), size(), PROT_NONE);
  }
}

void SharedMemory::DropCopy() {
  if (copy_ != nullptr) munmap(std::exchange(copy_, nullptr), size());
}

}  // namespace muster::client
