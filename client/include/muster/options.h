// The options of Group's methods, meant for designated initializers:
//
//   group.AllReduce(x, {.op = muster::ReduceOp::kMean, .out = x});
//
// Later releases may add fields, and will keep the order of these.

#ifndef MUSTER_OPTIONS_H_
#define MUSTER_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "muster/dtype.h"
#include "muster/hint.h"
#include "muster/tensor.h"

namespace muster {

struct ConnectOptions {
  // The daemon: "host:port" or "unix:PATH". The default is MUSTER_ADDRESS, and
  // without that a daemon of this replica's own, for a group of one.
  std::string address;
  // "1", "cpu:1" or a full device name. The default is MUSTER_DEVICE, and
  // without that the daemon's first free device.
  std::string device;
  // For connecting, and for calls that give none. The default is MUSTER_TIMEOUT
  // ("30s", "2m" or a number of seconds), and without that 10 minutes.
  std::optional<absl::Duration> timeout;
  // If false, tensors travel over gRPC even to a daemon on this host.
  bool shared_memory = true;
};

// Where a call puts its results: nowhere in particular, in one tensor, or in
// one for each of a list. An output may be the input itself.
class Outputs {
 public:
  // NOLINTBEGIN(*-explicit-constructor)
  Outputs() = default;
  Outputs(Tensor tensor) { tensors_.push_back(std::move(tensor)); }
  Outputs(const std::vector<Tensor>& tensors)
      : tensors_(tensors.begin(), tensors.end()) {}
  // NOLINTEND(*-explicit-constructor)

  absl::Span<const Tensor> tensors() const { return tensors_; }

 private:
  absl::InlinedVector<Tensor, 1> tensors_;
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
};

struct ReformOptions {
  // Go on without some replicas, as long as there are this many.
  std::optional<int> min_size;
  std::optional<absl::Duration> timeout;
};

}  // namespace muster

#endif  // MUSTER_OPTIONS_H_
