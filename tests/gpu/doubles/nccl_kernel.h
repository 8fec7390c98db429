// What the double of NCCL does on a stream. Ranks meet in shared memory, where
// each has a pipe to each other. Every message says what call it belongs to, so
// ranks that disagree on a call, or on the order of two, end their processes.

#pragma once

#include <nccl.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace muster::doubles {

inline constexpr int kMostRanks = 8;

// What a unique id leads to.
struct Meeting {
  struct Rank {
    std::atomic<bool> present;
    std::atomic<bool> stopped;
    int gpu;
    int size;
  };
  struct Pipe {
    static constexpr size_t kBytes = size_t{256} << 10;
    std::atomic<size_t> written;
    std::atomic<size_t> read;
    char bytes[kBytes];
  };

  Rank ranks[kMostRanks];
  Pipe pipes[kMostRanks][kMostRanks];  // From, and to.
};

// What must be equal on both ends of a message.
struct Signature {
  enum class Kind : int32_t {
    kAllGather,
    kAllReduce,
    kBroadcast,
    kReduce,
    kReduceScatter,
    kPair
  };

  bool operator==(const Signature&) const = default;

  Kind kind = Kind::kPair;
  ncclDataType_t type = ncclUint8;
  size_t count = 0;
  ncclRedOp_t op = ncclSum;
  int root = 0;
};

struct Operation {
  Signature signature;
  const void* from = nullptr;
  void* to = nullptr;
  int peer = 0;  // Of a pair, which sends if it has `from`.
};

// Ends the process unless every output of one rank's group is apart from all
// its other buffers, or in place in the way that NCCL defines for that
// operation.
void CheckOverlaps(const std::vector<Operation>& operations, int rank,
                   int size);

// Runs one rank's group of operations. It waits for ever for a peer that has
// died. If that has stopped instead, it ends without its results and without an
// error, as the real kernels may. The switch "hold" keeps it from starting.
void RunKernel(Meeting& meeting, int rank,
               const std::vector<Operation>& operations);

}  // namespace muster::doubles
