#include "collectives/plan/schedule.h"

namespace muster::collectives {
namespace {

using Kind = Transfer::Kind;

// Adds one block's transfers to a schedule, which grows as needed.
class BlockRouter {
 public:
  BlockRouter(Schedule& schedule, int block, const Route& route)
      : schedule_(schedule), block_(block), route_(route) {}

  void Combine(int round, int from, int to) {
    Add(round, {from, to, block_, Kind::kCombine});
  }

  void Copy(int round, int from, int to) {
    if (to != route_.origin) Add(round, {from, to, block_, Kind::kCopy});
  }

 private:
  void Add(size_t round, const Transfer& transfer) {
    if (transfer.from == transfer.to) return;
    if (schedule_.size() <= round) schedule_.resize(round + 1);
    schedule_[round].push_back(transfer);
  }

  Schedule& schedule_;
  const int block_;
  const Route& route_;
};

}  // namespace

Schedule DirectSchedule(int workers, absl::Span<const Route> routes) {
  Schedule schedule;
  for (int block = 0; block < static_cast<int>(routes.size()); ++block) {
    const auto& [origin, home, destination, lacks_part] = routes[block];
    BlockRouter router(schedule, block, routes[block]);
    if (origin == kAll) {
      for (int from = 0; from < workers; ++from) {
        if (lacks_part.empty() || !lacks_part[from])
          router.Combine(0, from, home);
      }
    } else {
      router.Copy(0, origin, home);
    }
    if (destination == kAll) {
      // Each home starts with its own neighbour, so that they do not all send
      // to the same worker at once.
      for (int step = 1; step < workers; ++step) {
        router.Copy(1, home, (home + step) % workers);
      }
    } else {
      router.Copy(1, home, destination);
    }
  }
  return schedule;
}

// A reduced block starts just after its home and goes once round, collecting
// each worker's part, so that it is whole when it reaches its home. A block for
// all then goes round again from where it is whole, and stops one short.
Schedule RingSchedule(int workers, absl::Span<const Route> routes) {
  Schedule schedule;
  for (int block = 0; block < static_cast<int>(routes.size()); ++block) {
    const auto& [origin, home, destination, lacks_part] = routes[block];
    BlockRouter router(schedule, block, routes[block]);
    const int start = origin == kAll ? home : origin;
    const auto after = [&](int steps) { return (start + steps) % workers; };
    int round = 0;
    for (int step = 1; origin == kAll && step < workers; ++step) {
      router.Combine(round++, after(step), after(step + 1));
    }
    for (int step = 1; destination == kAll && step < workers; ++step) {
      router.Copy(round++, after(step - 1), after(step));
    }
    if (destination != kAll) router.Copy(round, start, destination);
  }
  return schedule;
}

std::vector<Role> RolesOf(const Schedule& schedule, int blocks, int worker) {
  std::vector<Role> roles(blocks);
  for (const Round& round : schedule) {
    for (const auto& [from, to, block, kind] : round) {
      Role& role = roles[block];
      if (kind == Kind::kCombine) {
        if (to == worker) role.combine_from.push_back(from);
        if (from == worker) role.combine_to = to;
      } else {
        if (to == worker) role.copy_from = from;
        if (from == worker) role.copy_to.push_back(to);
      }
    }
  }
  return roles;
}

}  // namespace muster::collectives
