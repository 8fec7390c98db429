// A call's claim on the memory that it reads and writes, against every other
// call in flight in the process. Two claims conflict if they share a byte that
// either writes.
//
// Calls of one order, which are a group's collectives without a key, are made
// in the same sequence by every replica. So one of them can wait for those
// before it without a deadlock. Any other call could be waiting for a peer that
// waits for it, and is refused instead.
//
// Its Call owns it. Thread-compatible, and different claims need no common
// lock.

#pragma once

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "client/memory/footprint.h"

namespace muster::client {

class Claim {
 public:
  // Any address that stands for one group, or null for a call that has no place
  // in its group's order.
  using Order = const void*;

  Claim() = default;
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() { Release(); }

  // Takes effect, unless it conflicts with a claim of no order or of another.
  // It is then waiting() if it conflicts with one of its own order, or if
  // `behind` says that one of those waits. `collective` is for errors, and must
  // outlive it.
  absl::Status Make(Footprint reads, Footprint writes, Order order, bool behind,
                    absl::string_view collective);

  bool waiting() const { return waiting_; }
  // Ends the wait, and returns true, if it conflicts with no claim of its order
  // whose wait has ended. Ask in the sequence in which they were made.
  bool TryProceed();

  void Release();

 private:
  class Registry;

  Footprint reads_;
  Footprint writes_;
  Order order_ = nullptr;
  absl::string_view collective_;
  bool waiting_ = false;
  Registry* registry_ = nullptr;  // Null unless it is in effect.
};

}  // namespace muster::client
