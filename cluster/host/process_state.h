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

std::vector<pid_t> AllProcesses();

}  // namespace muster::cluster
