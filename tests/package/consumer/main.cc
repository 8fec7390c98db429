// A user's program. It includes every public header, which must all have been
// installed, and prints a gather of uneven parts.

#include <iostream>
#include <vector>

#include "muster/device_scope.h"
#include "muster/gradients.h"
#include "muster/group.h"
#include "muster/input.h"
#include "muster/local_cluster.h"
#include "muster/strategy.h"

int main() {
  absl::StatusOr<muster::Group> group = muster::Group::Connect();
  if (!group.ok()) {
    std::cerr << group.status() << "\n";
    return 1;
  }
  const std::vector<int> part(group->rank() + 1, group->rank() + 7);
  const muster::Tensor all = group->AllGather(part).value();
  for (const int value : all.values<int>()) std::cout << value << ";";
  std::cout << "\n";
}
