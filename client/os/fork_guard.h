// Keeps a forked child out of its parent's sessions. Thread-safe.
//
// A daemon learns of a replica's death from its socket closing, which a child's
// copy would put off. So a child closes those at once. It has none of the
// parent's threads and may have inherited their locks, so it must never touch a
// session either, not even to destroy it.

#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "proto/shm/unique_fd.h"

namespace muster::client {

// A number that is different in a forked child.
uint64_t ForkGeneration();

// A socket that no child inherits.
class PrivateSocket {
 public:
  // Forks wait while `open` runs, so it must not block.
  explicit PrivateSocket(absl::FunctionRef<proto::UniqueFd()> open);
  PrivateSocket(const PrivateSocket&) = delete;
  PrivateSocket& operator=(const PrivateSocket&) = delete;
  ~PrivateSocket();

  // -1 if opening failed.
  int fd() const { return fd_.get(); }
  // Hands the descriptor to an owner that will close it. Children still close
  // it too, for as long as this object lasts.
  int Release() { return fd_.Release(); }

 private:
  proto::UniqueFd fd_;
};

}  // namespace muster::client
