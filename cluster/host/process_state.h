// What /proc says of processes. Thread-safe.

#pragma once

#include <sys/types.h>

#include <vector>

namespace muster::cluster {

struct ProcessState {
  // 0 if the process is gone or hidden, or its parent is in another namespace.
  pid_t parent = 0;
  // Whether a signal has stopped it.
  bool stopped = false;
};

ProcessState StateOfProcess(pid_t pid);

// The processes, threads or descriptors that a folder of /proc lists.
std::vector<int> NumbersIn(const char* folder);

}  // namespace muster::cluster
