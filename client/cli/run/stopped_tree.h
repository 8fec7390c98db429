// Holds a process and all its descendants stopped, as Ctrl-Z does a process
// group, whichever groups and sessions they are in. Thread-compatible.

#pragma once

#include <sys/types.h>

#include <vector>

namespace muster::cli {

class StoppedTree {
 public:
  explicit StoppedTree(pid_t root);
  StoppedTree(const StoppedTree&) = delete;
  StoppedTree& operator=(const StoppedTree&) = delete;
  // Lets them go on, apart from those that were stopped already.
  ~StoppedTree();

 private:
  // Parents come before their children, so that none sees a child stop.
  std::vector<pid_t> stopped_;
};

}  // namespace muster::cli
