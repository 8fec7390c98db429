#include "client/os/shared_memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cstring>
#include <set>

#include "collectives/base/mutex.h"

namespace muster::client {

struct SharedMemory::Registry {
  Mutex mutex;  // Held across fork.
  std::set<SharedMemory*> shared ABSL_GUARDED_BY(mutex);
};

SharedMemory::Registry& SharedMemory::GetRegistry() {
  // Never destroyed: a tensor may outlive the other statics.
  static Registry& registry = *[] {
    pthread_atfork(
        []() ABSL_NO_THREAD_SAFETY_ANALYSIS {
          GetRegistry().mutex.Lock();
          for (SharedMemory* memory : GetRegistry().shared) memory->MakeCopy();
        },
        []() ABSL_NO_THREAD_SAFETY_ANALYSIS {
          for (SharedMemory* memory : GetRegistry().shared) memory->DropCopy();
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
}

void SharedMemory::MakeCopy() {
  copy_ = mmap(nullptr, size(), PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy_ == MAP_FAILED) return;
  madvise(copy_, size(), MADV_HUGEPAGE);
  std::memcpy(copy_, data(), size());
}

void SharedMemory::DropCopy() {
  if (copy_ != MAP_FAILED) munmap(copy_, size());
}

// Without memory for a copy, a child that touches the tensor ends with SIGSEGV.
void SharedMemory::AdoptCopy() {
  if (copy_ == MAP_FAILED ||
      mremap(copy_, size(), size(), MREMAP_MAYMOVE | MREMAP_FIXED, data()) ==
          MAP_FAILED) {
    mprotect(data(), size(), PROT_NONE);
  }
}

}  // namespace muster::client
