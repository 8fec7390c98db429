// Sizes at which 32-bit counts and gRPC's message limit would show. The
// heartbeat timeout is short, since no transfer may look like a death.

#include <cstdint>
#include <iostream>
#include <vector>

#include "tests/support/process.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;
constexpr int64_t kGibibyte = int64_t{1} << 30;

// Has no period that is a power of two, so a byte from a wrapped offset
// differs.
uint8_t Term(uint64_t index) { return index * 0x9e3779b97f4a7c15U >> 56; }

void Fill(uint8_t* bytes, int64_t count, int weight) {
  for (int64_t i = 0; i < count; ++i) bytes[i] = Term(i) * weight;
}

// The index of the first byte that Fill would not have written, or `count`.
int64_t CountRight(const uint8_t* bytes, int64_t count, int weight) {
  int64_t i = 0;
  while (i < count && bytes[i] == static_cast<uint8_t>(Term(i) * weight)) ++i;
  return i;
}

uint8_t* BytesOf(const Tensor& tensor) {
  return tensor.mutable_values<uint8_t>().data();
}

// Rank r's bytes have weight 2r + 1, so those of the sum have weight size *
// size.
void ReduceInPlace(Group& group, int64_t count, Memory memory) {
  const Tensor tensor = Allocate(group, memory, {count}, DType::kUInt8);
  Fill(BytesOf(tensor), count, 2 * group.rank() + 1);
  ASSERT_OK(
      group.AllReduce(tensor, {.out = tensor, .timeout = absl::Minutes(5)})
          .status());
  EXPECT_EQ(CountRight(BytesOf(tensor), count, group.size() * group.size()),
            count);
}

// Joins matrices of `rows` rows along their columns, of which each rank has its
// own number.
void GatherColumns(Group& group, int64_t rows,
                   const std::vector<int64_t>& columns) {
  const int64_t mine = columns[group.rank()];
  const Tensor part = Tensor::Empty({rows, mine}, DType::kUInt8).value();
  for (int row = 0; row < rows; ++row) {
    Fill(BytesOf(part) + row * mine, mine,
         2 * (row * group.size() + group.rank()) + 1);
  }
  std::vector<int64_t> sizes;
  const Tensor whole =
      group
          .AllGather(part,
                     {.axis = 1, .timeout = absl::Minutes(5), .sizes = &sizes})
          .value();
  ASSERT_EQ(sizes, columns);
  const uint8_t* next = BytesOf(whole);
  for (int piece = 0; piece < rows * group.size(); ++piece) {
    const int64_t count = columns[piece % group.size()];
    EXPECT_EQ(CountRight(next, count, 2 * piece + 1), count)
        << "piece " << piece;
    next += count;
  }
  EXPECT_EQ(next - BytesOf(whole), whole.num_bytes());
}

TEST(Large, OneBytePast4MiB) {
  const Testbed testbed({.devices = {1, 2}, .heartbeat_timeout = kHeartbeat});
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    ReduceInPlace(group, 4 * kMebibyte + 1, Memory::kPlain);
    GatherColumns(group, 1, {4 * kMebibyte + 1, 4 * kMebibyte + 1, 1});
  });
}

TEST(Large, OneElementPast2To31) {
  const Testbed testbed({.devices = {1, 1}, .heartbeat_timeout = kHeartbeat});
  Groups groups = testbed.Connect();
  for (const Memory memory : {Memory::kPlain, Memory::kShared}) {
    OnEach(groups, [&](Group& group) {
      ReduceInPlace(group, 2 * kGibibyte + 1, memory);
    });
  }
}

TEST(Large, AGatherWhoseTotalAlonePasses2GiB) {
  const Testbed testbed({.devices = {1, 1}, .heartbeat_timeout = kHeartbeat});
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    GatherColumns(group, 3, {400 * kMebibyte + 1, 300 * kMebibyte + 7});
  });
}

TEST(Large, ADaemonNeedsUnder128MiBToReduce1GiB) {
  for (const Transport transport :
       {Transport::kSharedMemory, Transport::kGrpc}) {
    const Testbed testbed({.devices = {2, 1},
                           .transport = transport,
                           .heartbeat_timeout = kHeartbeat});
    // Resident memory includes the pages of the staging areas.
    const int64_t before[] = {MemoryOf(testbed.pid(0), "VmRSS"),
                              MemoryOf(testbed.pid(1), "VmRSS")};
    Groups groups = testbed.Connect();
    OnEach(groups, [](Group& group) {
      ReduceInPlace(group, kGibibyte, Memory::kPlain);
    });
    for (const int worker : {0, 1}) {
      const int64_t growth =
          MemoryOf(testbed.pid(worker), "VmHWM") - before[worker];
      std::cout << "Worker " << worker << " grew by " << growth / kMebibyte
                << " MiB.\n";
      EXPECT_LT(growth, 128 * kMebibyte);
    }
  }
}

}  // namespace
}  // namespace muster::test
