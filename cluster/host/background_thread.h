// Threads that muster starts inside someone else's program.

#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace muster::cluster {

// The thread takes no signals, as those are for the program's own threads.
template <typename Function>
std::thread StartBackgroundThread(Function function) {
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  const absl::Cleanup restore = [&] {
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  };
  return std::thread(std::move(function));
}

}  // namespace muster::cluster
