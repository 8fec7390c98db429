// A tensor with a copy for each replica of a strategy, and rules by which the
// copies make one logical value. docs/strategies.md has them in tables.
//
// A Variable is a handle: its copies refer to the same state. Replicas may call
// it at the same time. An update that is refused changes nothing.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "muster/strategy.h"  // IWYU pragma: export
#include "muster/tensor.h"

namespace muster {

// When the replicas' values are combined.
enum class Synchronization : uint8_t {
  kOnWrite,  // Mirrored: at each update, so that the copies stay equal.
  kOnRead,   // Each replica updates its own copy, as for a metric.
};

// How they are combined.
enum class Aggregation : uint8_t { kNone, kSum, kMean, kOnlyFirstReplica };

struct VariableOptions {
  // Appears in errors. The default counts a strategy's variables.
  std::string name;
  Synchronization synchronization = Synchronization::kOnWrite;
  Aggregation aggregation = Aggregation::kNone;
  // For optimizers to consult. The default is true unless it is kOnRead.
  std::optional<bool> trainable;
};

class Variable {
 public:
  // Every copy starts from rank 0's `initial`. Every process must call it, in
  // cross-replica context, and with the same dtype, shape and options. A mean
  // of integers is INVALID_ARGUMENT.
  static absl::StatusOr<Variable> Create(Strategy& strategy,
                                         const TensorView& initial,
                                         const VariableOptions& options = {},
                                         CallSite site = CallSite::Here());

  const std::string& name() const;
  DType dtype() const;
  const Shape& shape() const;
  Synchronization synchronization() const;
  Aggregation aggregation() const;
  bool trainable() const;
  // The devices that hold this process's copies.
  const std::vector<std::string>& devices() const;

  // In replica context or a DeviceScope, that device's copy. Otherwise, this
  // process's first copy of a mirrored variable, and Save() of any other. The
  // result is contiguous, and later updates do not change it.
  absl::StatusOr<TensorView> Read(CallSite site = CallSite::Here()) const;

  // The logical value, which is the same in every process. All must call it, in
  // cross-replica context. Assign restores it, on any number of replicas.
  absl::StatusOr<TensorView> Save(CallSite site = CallSite::Here()) const;

  // `value` must have the variable's dtype and shape. In cross-replica context
  // every process must make the call, and rank 0's value counts.
  absl::Status Assign(const TensorView& value,
                      CallSite site = CallSite::Here());
  absl::Status AssignAdd(const TensorView& value,
                         CallSite site = CallSite::Here());
  absl::Status AssignSub(const TensorView& value,
                         CallSite site = CallSite::Here());

 private:
  class State;

  explicit Variable(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace muster
