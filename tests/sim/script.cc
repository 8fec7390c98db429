#include "tests/sim/script.h"

#include <cstddef>
#include <memory>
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

Operation RandomOperation(Random& random, int size, int most_length) {
  Operation operation{
      .collective = random.Pick({Collective::kAllReduce, Collective::kAllReduce,
                                 Collective::kAllGather, Collective::kAllGather,
                                 Collective::kBarrier}),
      .salt = random.Next()};
  if (random.OneIn(3)) operation.key = random.Below(2);
  if (operation.collective == Collective::kBarrier) return operation;

  if (random.OneIn(4)) operation.hint = Hint::kRing;
  if (size > 1 && random.OneIn(8)) operation.dissenter = random.Below(size);
  operation.axis = random.Below(2);
  operation.width = 1 + random.Below(3);
  const int most = random.OneIn(3) ? 2 : most_length;
  operation.lengths.assign(size, random.Below(most + 1));
  if (operation.collective == Collective::kAllGather) {
    operation.padded = random.OneIn(4);
    for (int64_t& length : operation.lengths) {
      length = random.OneIn(4) ? 0 : random.Below(most / size + 3);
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

collectives::Descriptor Operation::DescriptorOf(int rank) const {
  collectives::Descriptor descriptor;
  descriptor.collective = collective;
  descriptor.vote = collective == Collective::kCommit && rank != dissenter;
  if (lengths.empty()) return descriptor;
  descriptor.axis = axis;
  descriptor.hint = hint;
  descriptor.padded = padded;
  descriptor.inputs = {
      {rank == dissenter ? DType::kInt32 : DType::kUInt32,
       axis == 0 ? Shape{lengths[rank], width} : Shape{width, lengths[rank]}}};
  return descriptor;
}

Values Operation::InputOf(int rank) const {
  Values values;
  if (lengths.empty()) return values;
  Append(salt, RankFactor(salt, rank), 0, width * lengths[rank], values);
  return values;
}

Values Operation::Result() const {
  const auto size = static_cast<int>(lengths.size());
  Values values;
  if (collective == Collective::kAllReduce) {
    uint32_t sum = 0;
    for (int rank = 0; rank < size; ++rank) sum += RankFactor(salt, rank);
    Append(salt, sum, 0, width * lengths[0], values);
    return values;
  }
  const int64_t rows = axis == 0 ? 1 : width;
  for (int64_t row = 0; row < rows; ++row) {
    for (int rank = 0; rank < size; ++rank) {
      const int64_t count = lengths[rank] * width / rows;
      Append(salt, RankFactor(salt, rank), row * count, count, values);
    }
  }
  return values;
}

std::vector<int> Operation::Culprits() const {
  if (!dissenter || collective == Collective::kCommit) return {};
  // Two ranks tie, and the lower one wins.
  return {lengths.size() == 2 ? 1 : *dissenter};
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

}  // namespace muster::sim
