#include "muster/gradients.h"

#include "client/arithmetic.h"

namespace muster::internal {
namespace {

template <typename Make>
absl::StatusOr<std::vector<Tensor>> Map(const Leaves& leaves, Make make) {
  std::vector<Tensor> tensors;
  tensors.reserve(leaves.dense.size());
  for (const TensorView& leaf : leaves.dense) {
    if (!leaf.status().ok()) return leaf.status();
    absl::StatusOr<Tensor> tensor = make(leaf);
    if (!tensor.ok()) return tensor.status();
    tensors.push_back(*std::move(tensor));
  }
  return tensors;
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

// Without them, the call would quietly cut even parts.
absl::Status CheckHasSizes(const std::vector<int64_t>& sizes,
                           const Leaves& upstream) {
  if (!sizes.empty() || upstream.dense.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "the gradient needs the sizes that the forward call gave");
}

absl::StatusOr<std::vector<Tensor>> Divided(const Leaves& leaves, int divisor) {
  return Map(leaves, [divisor](const TensorView& leaf) {
    return client::Divide(leaf, divisor);
  });
}

absl::StatusOr<std::vector<Tensor>> ZerosLike(const Leaves& leaves) {
  return Map(leaves, [](const TensorView& leaf) {
    return client::Zeros(leaf.shape(), leaf.dtype());
  });
}

}  // namespace muster::internal
