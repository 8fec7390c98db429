// A call's arguments, as the SDK takes them. Reading them never fails: one that
// is wrong makes the input an invalid view, so that the call still takes its
// turn and every replica hears why.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "client/python/native/frames.h"
#include "client/python/native/tree.h"
#include "muster/options.h"

namespace muster::python {

struct Arguments {
  // It needs the GIL. `options` has those below by name, or None for a default,
  // and `out` is a tree or None. A broadcast gives the replica's rank, since on
  // its root an `out` that is the input may be read-only.
  Arguments(nb::handle tensors, nb::handle out, const nb::dict& options,
            std::optional<int> rank_in_broadcast = std::nullopt);

  CallOptions ForCall() const { return {name, key, timeout}; }
  GatherOptions ForGather(std::vector<int64_t>* sizes) const;
  ReduceOptions ForReduce() const;
  ScanOptions ForScan() const {
    return {op, exclusive, outputs, name, key, timeout};
  }
  ScatterOptions ForScatter(std::vector<int64_t>* sizes) const;

  CallSite site = CallersSite();
  absl::Status problem;
  Tree input;
  Outputs outputs;
  std::string name;
  std::optional<int64_t> key;
  std::optional<absl::Duration> timeout;
  int root = 0;
  int64_t tag = 0;
  std::optional<int> axis;
  ReduceOp op = ReduceOp::kSum;
  Hint hint = Hint::kAuto;
  std::optional<DType> compression;
  std::vector<int64_t> splits;
  std::vector<int64_t> receive_splits;
  bool padded = false;
  bool strict = false;
  bool stack = false;
  bool exclusive = false;
  bool vote = false;

 private:
  absl::Status Read(absl::string_view option, nb::handle value);
};

// Of None, seconds or a timedelta. It needs the GIL.
absl::StatusOr<std::optional<absl::Duration>> TimeoutFrom(nb::handle value);

}  // namespace muster::python
