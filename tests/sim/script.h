// The calls that simulated replicas make, and the results that they must get.
// Both are pure functions of a number, so every replica works them out alike.

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "collectives/agreement/descriptor.h"
#include "collectives/base/bytes.h"

namespace muster::sim {

using Values = std::vector<uint32_t>;

collectives::Bytes ToBytes(Values values);
Values ToValues(const collectives::Bytes& bytes);

// One collective call, as the whole group makes it, or a Send and its Recv.
struct Operation {
  bool Concerns(int rank) const;
  collectives::Descriptor DescriptorOf(int rank) const;
  Values InputOf(int rank) const;
  Values ResultOf(int rank) const;
  // The ranks that the call's deliberate mismatch must blame, if it has one.
  std::vector<int> Culprits() const;
  // Whether it has one that some rank does not wait for.
  bool BreaksGroup() const;

  collectives::Collective collective = collectives::Collective::kBarrier;
  // The root, or the sender and the receiver.
  int root = 0;
  int receiver = 0;
  std::optional<int64_t> key;
  Hint hint = Hint::kAuto;
  bool padded = false;
  // Each input has `width` lines of its rank's length. Those lie along `axis`.
  int axis = 0;
  int64_t width = 1;
  std::vector<int64_t> lengths;
  // A rank that gives another dtype, or that votes against a commit.
  std::optional<int> dissenter;
  // Makes the data differ from every other call's.
  uint64_t salt = 0;
  // Its place among the script's subgroups, in which its ranks then count.
  std::optional<int> subgroup;
  // Whether it is only checked, and whether some ranks then launch it early.
  bool check_only = false;
  bool launched_early = false;
};

// Ranks are the world's.
struct Subgroup {
  std::vector<int> ranks;
  std::optional<int> parent;  // An earlier subgroup.
  // A member whose first attempt has a bad argument, and one that comes to that
  // attempt too late.
  std::optional<int> dissenter;
  std::optional<int> latecomer;
};

// One turn of a training loop.
struct Script {
  // They are made before the operations, and closed after them.
  std::vector<Subgroup> subgroups;
  std::vector<Operation> operations;
  // Whether all are made before any is awaited. Each replica then picks its own
  // order among those of different keys.
  bool at_once = false;
  Operation commit = {.collective = collectives::Collective::kCommit};
};

// A group of `size` replicas, with tensors of up to `most_length`.
Script RandomScript(uint64_t seed, int size, int most_length);

// Adds overlapping and nested subgroups, with calls of their own.
void AddSubgroups(uint64_t seed, int size, int most_length, Script& script);

// Has each rank of some group send to the next. If `alone`, those take the
// place of all other calls, so that no rank hears of a failure from afar.
void AddRing(uint64_t seed, int size, int most_length, bool alone,
             Script& script);

// Turns about half of the operations into checks.
void Delegate(uint64_t seed, Script& script);

}  // namespace muster::sim
