#include "client/ops/accumulators.h"

namespace muster::client {

absl::StatusOr<Tensor> Widen(const collectives::Kernel& kernel,
                             const TensorView& input) {
  if (kernel.widen == nullptr) return Tensor::CopyOf(input);
  if (!input.contiguous() || input.gpu()) {
    const absl::StatusOr<Tensor> packed = Tensor::CopyOf(input);
    return packed.ok() ? Widen(kernel, *packed) : packed;
  }
  absl::StatusOr<Tensor> wide =
      Tensor::Empty(input.shape(), kernel.accumulator);
  if (wide.ok())
    kernel.widen(input.data(), wide->mutable_data(), input.num_elements());
  return wide;
}

absl::StatusOr<Tensor> Narrow(const collectives::Kernel& kernel,
                              const Tensor& sums, int64_t count) {
  if (kernel.finish == nullptr) return sums;
  absl::StatusOr<Tensor> result = Tensor::Empty(sums.shape(), kernel.output);
  if (result.ok())
    kernel.finish(sums.data(), result->mutable_data(), sums.num_elements(),
                  count);
  return result;
}

}  // namespace muster::client
