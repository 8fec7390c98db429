// The gradients of the collectives, for programs that differentiate.
//
// Each function takes the gradient of this replica's output, and returns that
// of its input, for the sum of all replicas' losses. It is one collective call,
// with the same errors as any, and takes a tensor or a nest. Pass it the axis,
// reduction or root of the forward call.

#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "muster/group.h"  // IWYU pragma: export

namespace muster {
namespace internal {

absl::Status CheckDifferentiable(ReduceOp op, const Leaves& upstream);
// The options that cut `upstream` where the forward call joined its parts.
absl::StatusOr<ScatterOptions> CutAsJoined(const Leaves& upstream, int axis,
                                           const std::vector<int64_t>& sizes,
                                           const CallOptions& call);
// Each of these gives a tensor for each dense leaf.
absl::StatusOr<std::vector<Tensor>> Divided(const Leaves& leaves, int divisor);
absl::StatusOr<std::vector<Tensor>> ZerosLike(const Leaves& leaves);

}  // namespace internal

// `sizes` is what the forward call put in GatherOptions::sizes.
template <typename T = TensorList>
absl::StatusOr<ResultOf<T>> AllGatherGradient(
    Group& group, const T& upstream, int axis,
    const std::vector<int64_t>& sizes, const CallOptions& call = {},
    CallSite site = CallSite::Here()) {
  const absl::StatusOr<ScatterOptions> cut = internal::CutAsJoined(
      internal::Flattened(upstream).leaves, axis, sizes, call);
  if (!cut.ok()) return group.Refuse(cut.status(), call, site);
  return group.ReduceScatter(upstream, *cut, site);
}

// Sums and means have a gradient. Other reductions are UNIMPLEMENTED.
template <typename T = TensorList>
absl::StatusOr<ResultOf<T>> AllReduceGradient(
    Group& group, const T& upstream, ReduceOp op, const CallOptions& call = {},
    CallSite site = CallSite::Here()) {
  const absl::Status status =
      internal::CheckDifferentiable(op, internal::Flattened(upstream).leaves);
  if (!status.ok()) return group.Refuse(status, call, site);
  return group.AllReduce(
      upstream,
      {.op = op, .name = call.name, .key = call.key, .timeout = call.timeout},
      site);
}

template <typename T = TensorList>
absl::StatusOr<ResultOf<T>> ReduceScatterGradient(
    Group& group, const T& upstream, int axis, ReduceOp op,
    const CallOptions& call = {}, CallSite site = CallSite::Here()) {
  const internal::Flattened flat(upstream);
  const absl::Status status = internal::CheckDifferentiable(op, flat.leaves);
  if (!status.ok()) return group.Refuse(status, call, site);
  // The reduction goes into the name, so that the roll call compares it.
  const GatherOptions options = {
      .axis = axis,
      .name = absl::StrCat(call.name, call.name.empty() ? "" : ": ",
                           "gradient of a ", NameOf(op)),
      .key = call.key,
      .timeout = call.timeout};
  if (op == ReduceOp::kSum) return group.AllGather(upstream, options, site);
  const auto scaled = internal::Divided(flat.leaves, group.size());
  if (!scaled.ok()) return group.Refuse(scaled.status(), call, site);
  return group.AllGather(flat.With(*scaled), options, site);
}

// All but the root get zeros, since their inputs were not read.
template <typename T = TensorList>
absl::StatusOr<ResultOf<T>> BroadcastGradient(
    Group& group, const T& upstream, int root, const CallOptions& call = {},
    CallSite site = CallSite::Here()) {
  const ReduceOptions options = {
      .name = call.name, .key = call.key, .timeout = call.timeout};
  if (group.rank() == root) return group.Reduce(upstream, root, options, site);
  const internal::Flattened flat(upstream);
  const auto zeros = internal::ZerosLike(flat.leaves);
  if (!zeros.ok()) return group.Refuse(zeros.status(), call, site);
  const absl::Status status =
      group.Reduce(upstream, root, options, site).status();
  if (!status.ok()) return status;
  return flat.With(*zeros);
}

// `sizes` is what the forward call put in ScatterOptions::sizes.
template <typename T = TensorList>
absl::StatusOr<ResultOf<T>> AllToAllGradient(Group& group, const T& upstream,
                                             int axis,
                                             const std::vector<int64_t>& sizes,
                                             const CallOptions& call = {},
                                             CallSite site = CallSite::Here()) {
  const absl::StatusOr<ScatterOptions> cut = internal::CutAsJoined(
      internal::Flattened(upstream).leaves, axis, sizes, call);
  if (!cut.ok()) return group.Refuse(cut.status(), call, site);
  return group.AllToAll(upstream, *cut, site);
}

}  // namespace muster
