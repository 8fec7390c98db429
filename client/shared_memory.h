// The memory of one tensor from Group::Empty. It keeps no descriptor open.
//
// A forked child would share its pages with the parent, and so could change the
// parent's calls. The child gets a copy-on-write mapping of them instead.
//
// Tensors own it. Thread-safe.

#ifndef MUSTER_CLIENT_SHARED_MEMORY_H_
#define MUSTER_CLIENT_SHARED_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "proto/local_channel.h"

namespace muster::client {

class SharedMemory {
 public:
  // Null, with errno set, if the memfd cannot be mapped.
  static std::shared_ptr<SharedMemory> Map(int fd, int64_t size);
  ~SharedMemory();

  std::byte* data() const { return shared_.data(); }
  int64_t size() const { return shared_.size(); }

  // As proto::Mapping::Detach.
  bool Detach(int64_t offset, int64_t size);

 private:
  struct Registry;

  SharedMemory(int fd, int64_t size) : shared_(fd, size) {}

  static Registry& GetRegistry();
  // In a forked child.
  void MakePrivate();

  const proto::Mapping shared_;
  // The registry's lock guards these two. The first is the mapping that a child
  // moves into the shared one's place, as it has no descriptor to make one.
  void* for_child_ = nullptr;
  bool detached_ = false;
};

}  // namespace muster::client

#endif  // MUSTER_CLIENT_SHARED_MEMORY_H_
