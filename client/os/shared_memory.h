// The memory of one tensor from Group::Empty. It keeps no descriptor open.
//
// A forked child would share its pages with the parent: it could change the
// parent's calls, and would see the parent's later writes. So a fork copies
// the memory for the child. Forks in quick succession, as of a data loader's
// workers, share what has not changed between them.
//
// Tensors own it. Thread-safe.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "proto/shm/local_channel.h"

namespace muster::client {

class SharedMemory {
 public:
  // Null, with errno set, if the memfd cannot be mapped.
  static std::shared_ptr<SharedMemory> Map(int fd, int64_t size);
  ~SharedMemory();

  // Frees this process's share of copies that no fork has used lately.
  static void DropOldCopies();

  std::byte* data() const { return shared_.data(); }
  int64_t size() const { return shared_.size(); }

  // As proto::Mapping::Detach.
  bool Detach(int64_t offset, int64_t size) const {
    return shared_.Detach(offset, size);
  }

 private:
  struct Registry;

  SharedMemory(int fd, int64_t size) : shared_(fd, size) {}

  static Registry& GetRegistry();
  // Before a fork, and after it in the child.
  void UpdateCopy();
  void AdoptCopy();
  void DropCopy();

  const proto::Mapping shared_;
  std::byte* copy_ = nullptr;  // Guarded by the registry's lock.
};

}  // namespace muster::client
