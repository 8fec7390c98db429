// Tells the daemon where the program is, whenever that asks.
//
// The thread that reads the daemon's replies answers at once, which shows that
// the process runs. Frames take the GIL, so they follow from a thread of their
// own, and nothing ever waits for that.
//
// A Session owns it. All but its destructor needs the connection's lock.

#pragma once

#include <pthread.h>

#include <memory>

#include "client/session/call_table.h"
#include "client/session/connection.h"
#include "muster/v1/worker.pb.h"

namespace muster::client {

// Adds the frames of that thread, or of one that says more. It may block.
using FrameReader = void (*)(pthread_t thread, v1::Stack& stack);

// For all sessions of the process. Only an interpreter has one.
void SetFrameReader(FrameReader reader);

class StackResponder {
 public:
  // Both must outlive it.
  StackResponder(Connection& connection, const CallTable& calls);
  ~StackResponder();

  // The program's thread is the one that connected, and then the one that makes
  // the collectives: the world's, if there are any.
  void NoteCaller(const Call& collective) {
    const bool is_worlds = collective.subgroup == nullptr;
    if (is_worlds || !has_worlds_) thread_ = collective.caller;
    has_worlds_ |= is_worlds;
  }
  // Whether the frames that it sends are those of another thread.
  bool ShowsAnother(pthread_t thread) const;
  void OnQuery();

 private:
  struct Shared;

  void Answer(v1::Stack stack);

  Connection& connection_;
  const CallTable& calls_;
  const std::shared_ptr<Shared> shared_;
  pthread_t thread_ = pthread_self();
  bool has_worlds_ = false;
  bool reading_ = false;
};

}  // namespace muster::client
