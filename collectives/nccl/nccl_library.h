// The part of NCCL that muster uses. It is loaded at run time, and only
// nccl_library.cc needs its header.
//
// Communicators are non-blocking: after Connect and after Launch, ask IsReady
// until it says so. No two threads may use one communicator at once.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "collectives/cuda/cuda_library.h"
#include "muster/dtype.h"

struct ncclComm;  // NOLINT(readability-identifier-naming): NCCL's name.

namespace muster::collectives {

// One call to NCCL, by one rank.
struct NcclOp {
  enum class Kind : uint8_t {
    kAllGather,
    kAllReduce,
    kBroadcast,
    kReduce,
    kReduceScatter,
    kSend,
    kRecv
  };

  Kind kind = Kind::kAllGather;
  Address from = 0;
  Address to = 0;
  int64_t count = 0;  // As NCCL counts for this kind.
  int root = 0;       // Or the other rank.
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
};

class Nccl {
 public:
  // One rank's end of a communicator.
  struct Endpoint {
    int rank = 0;
    Gpu gpu;
    ncclComm* comm = nullptr;
  };
  struct Work {
    const Endpoint* endpoint = nullptr;
    std::vector<NcclOp> ops;
  };

  // 22903 for 2.29.3.
  virtual int version() const = 0;

  // It serves one communicator, for which this process then listens.
  virtual absl::StatusOr<std::string> CreateId() const = 0;
  // Fills in each `comm`. Those that it sets need aborting even if it fails.
  virtual absl::Status Connect(const Cuda& cuda, const std::string& id,
                               int size,
                               absl::Span<Endpoint> endpoints) const = 0;
  // Issues all the work as one group. It is on the streams once IsReady.
  virtual absl::Status Launch(const Cuda& cuda,
                              absl::Span<const Work> work) const = 0;
  // The error is one that has happened since, at any time.
  virtual absl::StatusOr<bool> IsReady(const Endpoint& endpoint) const = 0;
  // Stops its work and frees it. This one blocks.
  virtual void Abort(const Endpoint& endpoint) const = 0;

 protected:
  ~Nccl() = default;
};

// Loads it once and for good, with or without a GPU. FAILED_PRECONDITION says
// what is missing.
absl::StatusOr<const Nccl*> LoadNccl();

}  // namespace muster::collectives
