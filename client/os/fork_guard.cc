#include "client/os/fork_guard.h"

#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <vector>

#include "collectives/base/mutex.h"

namespace muster::client {
namespace {

ino_t InodeOf(int fd) {
  struct stat status = {};
  return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino
                                                             : 0;
}

struct Entry {
  const PrivateSocket* owner = nullptr;
  int fd = -1;
  // Once released, the number may have been closed and used for something else.
  ino_t inode = 0;
};

struct Registry {
  std::atomic<uint64_t> generation = 0;
  Mutex mutex;  // Held across fork, so that no socket is half registered.
  std::vector<Entry> sockets ABSL_GUARDED_BY(mutex);
};

Registry& GetRegistry() {
  // Never destroyed: a session may outlive the other statics.
  static Registry& registry = *[] {
    pthread_atfork(
        []() ABSL_NO_THREAD_SAFETY_ANALYSIS { GetRegistry().mutex.Lock(); },
        []() ABSL_NO_THREAD_SAFETY_ANALYSIS { GetRegistry().mutex.Unlock(); },
        []() ABSL_NO_THREAD_SAFETY_ANALYSIS {
          Registry& inherited = GetRegistry();
          ++inherited.generation;
          for (const Entry& entry : inherited.sockets) {
            if (InodeOf(entry.fd) == entry.inode) close(entry.fd);
          }
          inherited.sockets.clear();
          inherited.mutex.Unlock();
        });
    return new Registry;
  }();
  return registry;
}

}  // namespace

uint64_t ForkGeneration() { return GetRegistry().generation; }

PrivateSocket::PrivateSocket(absl::FunctionRef<proto::UniqueFd()> open) {
  const MutexLock lock(GetRegistry().mutex);
  fd_ = open();
  if (fd_.valid()) GetRegistry().sockets.push_back({this, fd(), InodeOf(fd())});
}

PrivateSocket::~PrivateSocket() {
  const MutexLock lock(GetRegistry().mutex);
  std::erase_if(GetRegistry().sockets,
                [this](const Entry& entry) { return entry.owner == this; });
  fd_ = {};
}

}  // namespace muster::client
