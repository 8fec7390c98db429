#include "client/fork_guard.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "proto/local_channel.h"

namespace muster::client {
namespace {

struct Registry {
  std::atomic<uint64_t> generation = 0;
  std::mutex mutex;  // Held across fork, so that no socket is half registered.
  std::vector<int> sockets;
};

Registry& GetRegistry() {
  // Never destroyed: a session may outlive the other statics.
  static Registry& registry = *[] {
    pthread_atfork([] { GetRegistry().mutex.lock(); },
                   [] { GetRegistry().mutex.unlock(); },
                   [] {
                     Registry& inherited = GetRegistry();
                     ++inherited.generation;
                     for (const int fd : inherited.sockets) close(fd);
                     inherited.sockets.clear();
                     inherited.mutex.unlock();
                   });
    return new Registry;
  }();
  return registry;
}

}  // namespace

uint64_t ForkGeneration() { return GetRegistry().generation; }

PrivateSocket::PrivateSocket(const std::string& name) {
  const std::lock_guard lock(GetRegistry().mutex);
  fd_ = proto::ConnectTo(name);
  if (fd_.valid()) GetRegistry().sockets.push_back(fd_.get());
}

PrivateSocket::~PrivateSocket() {
  const std::lock_guard lock(GetRegistry().mutex);
  std::erase(GetRegistry().sockets, fd_.get());
  fd_ = {};
}

}  // namespace muster::client
