#include "tests/sim/script.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <numeric>
#include <utility>

#include "tests/sim/random.h"

namespace muster::sim {
namespace {

using collectives::Collective;

// An element is the product of two odd numbers, one for its rank and one for
// its place. So a sum over any number of ranks costs one multiplication.
uint32_t RankFactor(uint64_t salt, int64_t rank) { return Mix(salt, rank) | 1; }
uint32_t PlaceFactor(uint64_t salt, int64_t at) { return Mix(~salt, at) | 1; }

void Append(uint64_t salt, uint32_t factor, int64_t begin, int64_t count,
            Values& values) {
  for (int64_t at = begin; at < begin + count; ++at) {
    values.push_back(factor * PlaceFactor(salt, at));
  }
}

// A stretch along the axis of one rank's input, or of the sum of all.
struct Slab {
  uint32_t factor = 0;
  int64_t whole = 0;  // The input's length.
  int64_t begin = 0;
  int64_t length = 0;

  // What `rank` gets of it, if it is cut as evenly as can be.
  Slab PartFor(int64_t rank, int64_t size) const {
    return {factor, whole, rank * (whole / size) + std::min(rank, whole % size),
            whole / size + (rank < whole % size ? 1 : 0)};
  }
};

// Makes an input without bytes take its dtype and shape from the other ranks.
void LeaveToOthers(collectives::Descriptor& descriptor) {
  using Kind = collectives::FlexibleInput::Kind;
  if (!descriptor.shape_only && !(descriptor.traits().joins &&
                                  collectives::InputBytesOf(descriptor) == 0))
    return;
  descriptor.inputs = {{DType::kFloat64, {0, 0}}};
  descriptor.flexible = {
      {.kind = descriptor.shape_only ? Kind::kPlaceholder : Kind::kEmpty}};
}

Operation RandomOperation(Random& random, int size, int most_length) {
  Operation operation{
      .collective =
          random.OneIn(2)
              ? random.Pick({Collective::kAllReduce, Collective::kAllReduce,
                             Collective::kAllGather, Collective::kAllGather,
                             Collective::kBarrier})
              : random.Pick(
                    {Collective::kBroadcast, Collective::kReduce,
                     Collective::kGather, Collective::kScatter,
                     Collective::kReduceScatter, Collective::kAllToAll,
                     size > 1 ? Collective::kSend : Collective::kBarrier}),
      .root = static_cast<int>(random.Below(size)),
      .salt = random.Next()};
  const collectives::Traits& traits = TraitsOf(operation.collective);
  if (random.OneIn(3) && !traits.point_to_point)
    operation.key = random.Below(2);
  if (operation.collective == Collective::kBarrier) return operation;

  if (traits.point_to_point) {
    operation.receiver = (operation.root + 1 + random.Below(size - 1)) % size;
  } else if (random.OneIn(4)) {
    operation.hint = Hint::kRing;
  }
  // Those who take what comes have no dtype to get wrong.
  if (size > 1 && random.OneIn(8) && !traits.point_to_point &&
      operation.collective != Collective::kScatter) {
    operation.dissenter = random.Below(size);
  }
  operation.axis = random.Below(2);
  operation.width = 1 + random.Below(3);
  const int most = random.OneIn(3) ? 2 : most_length;
  operation.lengths.assign(size, random.Below(most + 1));
  if (traits.joins) {
    operation.padded = !traits.cuts && random.OneIn(4);
    for (int64_t& length : operation.lengths) {
      length = random.OneIn(4)
                   ? 0
                   : random.Below(most / (traits.cuts ? 1 : size) + 3);
    }
  }
  return operation;
}

}  // namespace

collectives::Bytes ToBytes(Values values) {
  const auto owner = std::make_shared<const Values>(std::move(values));
  return {{reinterpret_cast<const std::byte*>(owner->data()),
           owner->size() * sizeof(uint32_t)},
          owner};
}

Values ToValues(const collectives::Bytes& bytes) {
  Values values(bytes.size() / sizeof(uint32_t));
  bytes.CopyTo(reinterpret_cast<std::byte*>(values.data()));
  return values;
}

bool Operation::Concerns(int rank) const {
  return collective != Collective::kSend || rank == root || rank == receiver;
}

collectives::Descriptor Operation::DescriptorOf(int rank) const {
  collectives::Descriptor descriptor;
  descriptor.collective = collective;
  descriptor.vote = collective == Collective::kCommit && rank != dissenter;
  const collectives::Traits& traits = TraitsOf(collective);
  if (traits.has_root()) descriptor.root = root;
  descriptor.shape_only =
      (traits.from_root || traits.point_to_point) && rank != root;
  if (traits.point_to_point && rank == root) descriptor.root = receiver;
  if (traits.point_to_point && rank != root)
    descriptor.collective = Collective::kRecv;
  descriptor.check_only = check_only;
  descriptor.launched_early =
      launched_early && (rank == 0 || Mix(salt, ~rank) % 2 == 0);
  if (lengths.empty()) return descriptor;
  descriptor.axis = axis;
  descriptor.hint = hint;
  descriptor.padded = padded;
  descriptor.inputs = {
      {rank == dissenter ? DType::kInt32 : DType::kUInt32,
       axis == 0 ? Shape{lengths[rank], width} : Shape{width, lengths[rank]}}};
  if (!dissenter && !check_only && Mix(salt, rank) % 3 == 0)
    LeaveToOthers(descriptor);
  return descriptor;
}

Values Operation::InputOf(int rank) const {
  Values values;
  if (lengths.empty() || check_only || DescriptorOf(rank).shape_only)
    return values;
  Append(salt, RankFactor(salt, rank), 0, width * lengths[rank], values);
  return values;
}

Values Operation::ResultOf(int rank) const {
  const collectives::Traits& traits = TraitsOf(collective);
  const auto size = static_cast<int>(lengths.size());
  if (size == 0 || check_only || (traits.to_root && rank != root) ||
      (traits.point_to_point && rank == root)) {
    return {};
  }
  std::vector<Slab> slabs;
  for (int from = 0; from < size; ++from) {
    if (traits.reduces && from > 0) {
      slabs.back().factor += RankFactor(salt, from);
    } else if (traits.reduces || traits.joins || from == root) {
      slabs.push_back(
          {RankFactor(salt, from), lengths[from], 0, lengths[from]});
    }
  }
  Values values;
  const int64_t rows = axis == 0 ? 1 : width;
  const int64_t inner = width / rows;
  for (int64_t row = 0; row < rows; ++row) {
    for (const Slab& whole : slabs) {
      const Slab slab = traits.cuts ? whole.PartFor(rank, size) : whole;
      Append(salt, slab.factor, (row * slab.whole + slab.begin) * inner,
             slab.length * inner, values);
    }
  }
  return values;
}

std::vector<int> Operation::Culprits() const {
  if (!dissenter || collective == Collective::kCommit) return {};
  // Two ranks tie, and the lower one wins.
  return {lengths.size() == 2 ? 1 : *dissenter};
}

bool Operation::BreaksGroup() const {
  return launched_early && !Culprits().empty();
}

Script RandomScript(uint64_t seed, int size, int most_length) {
  Random random(seed);
  Script script{.at_once = random.OneIn(2)};
  for (int count = 1 + random.Below(4); count > 0; --count) {
    script.operations.push_back(RandomOperation(random, size, most_length));
  }
  if (random.OneIn(8)) script.commit.dissenter = random.Below(size);
  return script;
}

void AddSubgroups(uint64_t seed, int size, int most_length, Script& script) {
  Random random(Mix(seed, 1));
  std::vector<int> world(size);
  std::iota(world.begin(), world.end(), 0);
  for (int index = 0, count = 1 + random.Below(3); index < count; ++index) {
    Subgroup subgroup;
    if (index > 0 && random.OneIn(3)) subgroup.parent = random.Below(index);
    subgroup.ranks =
        subgroup.parent ? script.subgroups[*subgroup.parent].ranks : world;
    std::vector<int>& ranks = subgroup.ranks;
    for (int drop = random.Below(std::max<int>(ranks.size() - 1, 1)); drop > 0;
         --drop) {
      ranks.erase(ranks.begin() + random.Below(ranks.size()));
    }
    if (random.OneIn(10)) {
      subgroup.dissenter = ranks[random.Below(ranks.size())];
      if (random.OneIn(2))
        subgroup.latecomer = ranks[random.Below(ranks.size())];
    }
    for (int calls = 1 + random.Below(3); calls > 0; --calls) {
      Operation operation =
          RandomOperation(random, static_cast<int>(ranks.size()), most_length);
      operation.subgroup = index;
      std::vector<Operation>& all = script.operations;
      all.insert(all.begin() + random.Below(all.size() + 1), operation);
    }
    script.subgroups.push_back(std::move(subgroup));
  }
}

void AddRing(uint64_t seed, int size, int most_length, bool alone,
             Script& script) {
  Random random(Mix(seed, 2));
  if (alone) script.operations.clear();
  std::optional<int> subgroup;
  if (!script.subgroups.empty() && random.OneIn(2)) {
    subgroup = random.Below(script.subgroups.size());
    size = static_cast<int>(script.subgroups[*subgroup].ranks.size());
  }
  for (int rank = 0; rank < size && size > 1; ++rank) {
    Operation send{.collective = Collective::kSend,
                   .root = rank,
                   .receiver = (rank + 1) % size,
                   .salt = random.Next(),
                   .subgroup = subgroup};
    send.lengths.assign(size, random.Below(most_length + 1));
    script.operations.push_back(std::move(send));
  }
}

void Delegate(uint64_t seed, Script& script) {
  Random random(Mix(seed, 3));
  for (Operation& operation : script.operations) {
    operation.check_only = random.OneIn(2);
    // A broken subgroup would fail each step, and not only this one.
    operation.launched_early = operation.check_only && random.OneIn(2) &&
                               !(operation.subgroup && operation.dissenter);
  }
}

}  // namespace muster::sim
