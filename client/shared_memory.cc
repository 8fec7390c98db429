#include "client/shared_memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <mutex>
#include <set>

namespace muster::client {

struct SharedMemory::Registry {
  std::mutex mutex;  // Held across fork.
  std::set<SharedMemory*> shared;
};

SharedMemory::Registry& SharedMemory::GetRegistry() {
  // Never destroyed: a tensor may outlive the other statics.
  static Registry& registry = *[] {
    pthread_atfork([] { GetRegistry().mutex.lock(); },
                   [] { GetRegistry().mutex.unlock(); },
                   [] {
                     Registry& inherited = GetRegistry();
                     for (SharedMemory* memory : inherited.shared)
                       memory->MakePrivate();
                     inherited.shared.clear();
                     inherited.mutex.unlock();
                   });
    return new Registry;
  }();
  return registry;
}

std::shared_ptr<SharedMemory> SharedMemory::Map(int fd, int64_t size) {
  std::shared_ptr<SharedMemory> memory(new SharedMemory(fd, size));
  if (memory->data() == nullptr) return nullptr;
  // It takes nothing but address space.
  void* for_child =
      mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
  if (for_child == MAP_FAILED) return nullptr;
  const std::lock_guard lock(GetRegistry().mutex);
  memory->for_child_ = for_child;
  GetRegistry().shared.insert(memory.get());
  return memory;
}

SharedMemory::~SharedMemory() {
  const std::lock_guard lock(GetRegistry().mutex);
  GetRegistry().shared.erase(this);
  if (for_child_ != nullptr) munmap(for_child_, size());
}

bool SharedMemory::Detach(int64_t offset, int64_t size) {
  const std::lock_guard lock(GetRegistry().mutex);
  detached_ = true;
  return shared_.Detach(offset, size);
}

void SharedMemory::MakePrivate() {
  // What was written to detached pages is not in the memfd.
  if (!detached_ && mprotect(for_child_, size(), PROT_READ | PROT_WRITE) == 0 &&
      mremap(for_child_, size(), size(), MREMAP_MAYMOVE | MREMAP_FIXED,
             data()) != MAP_FAILED) {
    for_child_ = nullptr;
  } else if (!shared_.Detach(0, size())) {
    mprotect(data(), size(), PROT_READ);
  }
}

}  // namespace muster::client
