#include "muster/gradients.h"

#include "client/ops/arithmetic.h"

namespace muster::internal {
namespace {

// Puts what was worked out on the host where `leaf` is.
absl::StatusOr<Tensor> Beside(const TensorView& leaf,
                              absl::StatusOr<Tensor> result) {
  if (!result.ok() || !leaf.gpu()) return result;
  return Tensor::CopyOf(*result, leaf.gpu());
}

}  // namespace

absl::Status CheckDifferentiable(ReduceOp op, const Leaves& upstream) {
  if (op != ReduceOp::kSum && op != ReduceOp::kMean) {
    return absl::UnimplementedError("only sums and means have a gradient");
  }
  for (const TensorView& leaf : upstream.dense) {
    if (op == ReduceOp::kSum || client::IsFloating(leaf.dtype())) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "the gradient of a mean cannot be ", NameOf(leaf.dtype())));
  }
  return absl::OkStatus();
}

absl::StatusOr<ScatterOptions> CutAsJoined(const Leaves& upstream, int axis,
                                           const std::vector<int64_t>& sizes,
                                           const CallOptions& call) {
  // Without them, the call would quietly cut even parts.
  if (sizes.empty() && !upstream.dense.empty()) {
    return absl::InvalidArgumentError(
        "the gradient needs the sizes that the forward call gave");
  }
  return ScatterOptions{.axis = axis,
                        .splits = sizes,
                        .name = call.name,
                        .key = call.key,
                        .timeout = call.timeout};
}

absl::StatusOr<std::vector<Tensor>> Divided(const Leaves& leaves, int divisor) {
  return client::MapTensors(leaves.dense, [divisor](const TensorView& leaf) {
    return Beside(leaf, client::Divide(leaf, divisor));
  });
}

absl::StatusOr<std::vector<Tensor>> ZerosLike(const Leaves& leaves) {
  return client::MapTensors(leaves.dense, [](const TensorView& leaf) {
    return Beside(leaf, client::Zeros(leaf.shape(), leaf.dtype()));
  });
}

}  // namespace muster::internal
