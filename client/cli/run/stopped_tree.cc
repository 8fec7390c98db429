#include "client/cli/run/stopped_tree.h"

#include <csignal>
#include <cstddef>
#include <set>

#include "cluster/host/process_state.h"

namespace muster::cli {

StoppedTree::StoppedTree(pid_t root) : stopped_{root} {
  kill(root, SIGSTOP);
  // A process may have started another before its turn came.
  std::set<pid_t> tree = {root};
  for (size_t known = 0; known < tree.size();) {
    known = tree.size();
    for (const pid_t pid : cluster::NumbersIn("/proc")) {
      if (tree.contains(pid)) continue;
      const cluster::ProcessState state = cluster::StateOfProcess(pid);
      if (!tree.contains(state.parent)) continue;
      tree.insert(pid);
      if (!state.stopped && kill(pid, SIGSTOP) == 0) stopped_.push_back(pid);
    }
  }
}

StoppedTree::~StoppedTree() {
  for (; !stopped_.empty(); stopped_.pop_back()) kill(stopped_.back(), SIGCONT);
}

}  // namespace muster::cli
