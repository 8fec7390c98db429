#include "tests/unit/collectives/schedule_checker.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace muster::collectives {
namespace {

using Kind = Transfer::Kind;
using Parts = uint64_t;  // A bit for each worker.

Parts PartOf(int worker) { return Parts{1} << worker; }

// What one worker holds of one block, and the last rounds that touched it.
struct Value {
  Parts parts = 0;
  int read = -1;
  int written = -1;
  int replaced = -1;
};

class Machine {
 public:
  Machine(int workers, absl::Span<const Route> routes)
      : workers_(workers), routes_(routes), values_(workers * routes.size()) {
    for (int block = 0; block < blocks(); ++block) {
      for (int worker = 0; worker < workers; ++worker) {
        At(block, worker).parts = Whole(block) & PartOf(worker);
      }
    }
  }

  // Without a conflict, the order of a round's transfers makes no difference,
  // so they may as well run one by one. Returns the flaw, or null.
  const char* Run(int round, const Transfer& transfer) {
    const auto& [from, to, block, kind] = transfer;
    if (std::min({from, to, block}) < 0 || std::max(from, to) >= workers_ ||
        block >= blocks() || from == to) {
      return "no such link or block";
    }
    Value& source = At(block, from);
    Value& target = At(block, to);
    if (source.written == round || target.read == round) {
      return "a value is both read and written";
    }
    if ((kind == Kind::kCopy ? target.written : target.replaced) == round) {
      return "a value is written twice";
    }
    source.read = round;
    target.written = round;
    if (kind == Kind::kCopy) {
      if (source.parts != Whole(block)) return "the value is not whole";
      if (target.parts == Whole(block)) return "the receiver has it already";
      target.parts = source.parts;
      target.replaced = round;
      return nullptr;
    }
    if ((source.parts & target.parts) != 0) return "a part is counted twice";
    if (source.parts == 0 || target.parts == 0) return "an operand is missing";
    target.parts |= std::exchange(source.parts, 0);
    return nullptr;
  }

  std::string CheckEnd() {
    for (int block = 0; block < blocks(); ++block) {
      const int destination = routes_[block].destination;
      for (int worker = 0; worker < workers_; ++worker) {
        const Parts missing = Whole(block) & ~At(block, worker).parts;
        if (missing != 0 && (destination == kAll || destination == worker)) {
          return absl::StrCat("block ", block, " ends at worker ", worker,
                              " without the part of worker ",
                              std::countr_zero(missing));
        }
      }
    }
    return "";
  }

 private:
  int blocks() const { return static_cast<int>(routes_.size()); }
  Value& At(int block, int worker) {
    return values_[block * workers_ + worker];
  }
  Parts Whole(int block) const {
    const int origin = routes_[block].origin;
    return origin == kAll ? PartOf(workers_) - 1 : PartOf(origin);
  }

  const int workers_;
  const absl::Span<const Route> routes_;
  std::vector<Value> values_;
};

// Counts transfers, in whichever round.
class TransferCounts {
 public:
  TransferCounts(int workers, int blocks)
      : workers_(workers), counts_(size_t{2} * blocks * workers * workers) {}

  void Add(int from, int to, int block, Kind kind) {
    if (from == kNobody || to == kNobody) return;
    ++counts_[((block * workers_ + from) * workers_ + to) * 2 +
              static_cast<int>(kind)];
  }
  bool operator==(const TransferCounts&) const = default;

 private:
  int workers_;
  std::vector<int> counts_;
};

}  // namespace

std::string CheckSchedule(int workers, absl::Span<const Route> routes,
                          const Schedule& schedule) {
  Machine machine(workers, routes);
  for (int round = 0; std::cmp_less(round, schedule.size()); ++round) {
    for (const Transfer& transfer : schedule[round]) {
      if (const char* flaw = machine.Run(round, transfer)) {
        return absl::StrCat("round ", round, ", block ", transfer.block,
                            " from ", transfer.from, " to ", transfer.to, ": ",
                            flaw);
      }
    }
  }
  return machine.CheckEnd();
}

std::string CheckRoles(int workers, int blocks, const Schedule& schedule) {
  TransferCounts planned(workers, blocks);
  TransferCounts sent = planned;
  TransferCounts awaited = planned;
  for (const Round& round : schedule) {
    for (const auto& [from, to, block, kind] : round) {
      planned.Add(from, to, block, kind);
    }
  }
  for (int self = 0; self < workers; ++self) {
    const std::vector<Role> roles = RolesOf(schedule, blocks, self);
    for (int block = 0; block < blocks; ++block) {
      const Role& role = roles[block];
      sent.Add(self, role.combine_to, block, Kind::kCombine);
      for (const int to : role.copy_to) sent.Add(self, to, block, Kind::kCopy);
      awaited.Add(role.copy_from, self, block, Kind::kCopy);
      for (const int from : role.combine_from) {
        awaited.Add(from, self, block, Kind::kCombine);
      }
    }
  }
  if (sent != planned) return "the roles do not send what the schedule says";
  if (awaited != planned) return "the roles do not await what is sent";
  return "";
}

}  // namespace muster::collectives
