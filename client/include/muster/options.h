// The options of Group's methods, meant for designated initializers:
//
//   group.AllReduce(x, {.op = muster::ReduceOp::kMean, .out = x});
//
// Later releases may add fields, and will keep the order of these.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "absl/types/span.h"
#include "muster/dtype.h"
#include "muster/hint.h"
#include "muster/tensor.h"

namespace muster {

struct ConnectOptions {
  // The daemon: "host:port" or "unix:PATH". The default is MUSTER_ADDRESS, and
  // without that one that is started as docs/discovery.md describes.
  std::string address;
  // "cpu:1", "gpu:0", a full device name, or a place among the devices. The
  // default is MUSTER_DEVICE, and without that the launcher's or a free one.
  std::string device;
  // For connecting, and for calls that give none. The default is MUSTER_TIMEOUT
  // ("30s", "2m" or a number of seconds), and without that 10 minutes.
  std::optional<absl::Duration> timeout;
  // If false, tensors travel over gRPC even to a daemon on this host.
  bool shared_memory = true;
  // For a daemon that is protected (docs/security.md). The defaults are
  // MUSTER_TOKEN or MUSTER_TOKEN_FILE, and MUSTER_TLS_DIR.
  std::string token;
  std::string tls_dir;
  // What errors and status call the group, in place of "world".
  std::string label;

  // The job to join; docs/jobs.md has the rules. The default is MUSTER_JOB, and
  // without that a launcher's. Without an address, it meets on this host.
  std::string job;
  // How many replicas the job has. The default is one for each device of the
  // cluster, or with `min_size`, as many as come.
  std::optional<int> size;
  // The default goes by worker, and then by device.
  std::optional<int> rank;
  // The job starts with this many, and others join at a Reform.
  std::optional<int> min_size;
  // What the other members know this replica by, in every epoch.
  std::string name;
};

// A member of a group: its rank, or its name.
struct RankOrName {
  // NOLINTBEGIN(*-explicit-constructor)
  RankOrName(int its_rank = 0) : rank(its_rank) {}
  RankOrName(std::string its_name) : name(std::move(its_name)) {}
  RankOrName(const char* its_name) : name(its_name) {}
  // NOLINTEND(*-explicit-constructor)

  int rank = 0;
  std::optional<std::string> name;
};

// Where a call puts its results: nowhere in particular, in one tensor, or in
// one for each tensor of a nest, in order. An output may be the input itself.
class Outputs {
 public:
  // NOLINTBEGIN(*-explicit-constructor)
  Outputs() = default;
  Outputs(Tensor tensor) : one_(std::move(tensor)) {}
  Outputs(std::vector<Tensor> tensors)
      : list_(std::make_shared<const std::vector<Tensor>>(std::move(tensors))) {
  }
  // NOLINTEND(*-explicit-constructor)

  absl::Span<const Tensor> tensors() const {
    if (list_ != nullptr) return *list_;
    return {one_ ? &*one_ : nullptr, one_ ? size_t{1} : 0};
  }

 private:
  std::optional<Tensor> one_;
  std::shared_ptr<const std::vector<Tensor>> list_;  // Options get copied.
};

// Every call takes these three.
struct CallOptions {
  // Must be the same on every replica, and appears in errors.
  std::string name;
  // An explicit instance key. Calls with one match in any order, first in first
  // out per key. Calls without one match by their order.
  std::optional<int64_t> key;
  // For the whole call. When it runs out, the group breaks.
  std::optional<absl::Duration> timeout;
};

struct ReduceOptions {
  ReduceOp op = ReduceOp::kSum;
  Outputs out;
  std::string name;
  std::optional<int64_t> key;
  std::optional<absl::Duration> timeout;
  Hint hint = Hint::kAuto;
  // Reduces along this axis as well as across replicas, which may differ in
  // length along it. For sum and mean; a mean divides by the total length.
  std::optional<int> axis;
  // kFloat16 or kBFloat16: float32 sums and means travel between workers in
  // that type. docs/collectives.md gives the error bound.
  std::optional<DType> compression;
  // A flag that travels with the call, for Future::voters.
  bool vote = false;
};

struct GatherOptions {
  // A negative axis counts from the end.
  int axis = 0;
  Outputs out;
  std::string name;
  std::optional<int64_t> key;
  std::optional<absl::Duration> timeout;
  Hint hint = Hint::kAuto;
  // Pads every part to the longest on the wire, and trims it after, as NCCL
  // must. The result is the same.
  bool padded = false;
  // Insists on equal shapes.
  bool strict = false;
  // If given, gets each rank's length along the axis (for a list, one tensor
  // after another) when the call succeeds. It must last until the call ends.
  std::vector<int64_t>* sizes = nullptr;
  // As in ReduceOptions.
  bool vote = false;
  // Joins tensors of one shape, scalars too, along a new axis at `axis`.
  bool stack = false;
};

struct ScanOptions {
  ReduceOp op = ReduceOp::kSum;
  // Leaves out the replica's own input. Rank 0 then gets the reduction's
  // identity, such as 0 for a sum.
  bool exclusive = false;
  Outputs out;
  std::string name;
  std::optional<int64_t> key;
  std::optional<absl::Duration> timeout;
};

struct BroadcastOptions {
  Outputs out;
  std::string name;
  std::optional<int64_t> key;
  std::optional<absl::Duration> timeout;
  Hint hint = Hint::kAuto;
};

// For the collectives that cut a tensor into a part for each rank.
struct ScatterOptions {
  // A negative axis counts from the end.
  int axis = 0;
  // The parts' lengths along the axis, by rank: once for all tensors of a nest,
  // or for one after another. The default is as even as can be, longer parts
  // first.
  std::vector<int64_t> splits;
  // For ReduceScatter only.
  ReduceOp op = ReduceOp::kSum;
  Outputs out;
  std::string name;
  std::optional<int64_t> key;
  std::optional<absl::Duration> timeout;
  Hint hint = Hint::kAuto;
  // For ReduceScatter only, as in ReduceOptions.
  std::optional<DType> compression;
  // For AllToAll only: gets the length that each rank sent, as in
  // GatherOptions.
  std::vector<int64_t>* sizes = nullptr;
  // For AllToAll of one tensor: the length that this replica expects from each
  // rank. The roll call compares them with the senders' splits.
  std::vector<int64_t> receive_splits;
};

struct SendOptions {
  int64_t tag = 0;
  std::string name;
  std::optional<absl::Duration> timeout;
};

// In place of the rank to receive from.
inline constexpr int kAnyRank = -1;

struct RecvOptions {
  int64_t tag = 0;
  Outputs out;
  std::string name;
  std::optional<absl::Duration> timeout;
  // If given, gets the sender's rank when the call succeeds. It must last until
  // the call ends.
  int* source = nullptr;
};

struct SubgroupOptions {
  // Must be the same on every member, and appears in errors and in status.
  std::string name;
  std::optional<absl::Duration> timeout;
  // Appears in place of the name. Members need not agree on it.
  std::string label;
  // Numbers the members in the order in which they are given.
  bool keep_order = false;
};

struct ReformOptions {
  // Go on without some replicas, as long as there are this many.
  std::optional<int> min_size;
  std::optional<absl::Duration> timeout;
  // Members to evict. Nobody waits for them, and one member's word is enough.
  std::vector<RankOrName> exclude;
};

}  // namespace muster
