#include "client/ops/axis_sum.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/ops/accumulators.h"
#include "collectives/base/status_macros.h"
#include "collectives/kernels/kernels.h"
#include "collectives/tensor/shape.h"
#include "collectives/tensor/tensor_copy.h"

namespace muster::client {
namespace {

using collectives::Kernel;
using collectives::ToString;

// The sum along `axis`, which it keeps with a length of one. Adding in halves
// makes long vectors for the kernel, and an error that grows only with the
// logarithm of the length.
absl::StatusOr<Tensor> SumAlong(const Kernel& kernel, const TensorView& input,
                                int axis) {
  Shape shape = input.shape();
  int64_t length = std::exchange(shape[axis], 1);
  absl::StatusOr<Tensor> sum = Tensor::Empty(shape, kernel.accumulator);
  if (!sum.ok() || sum->num_elements() == 0) return sum;
  const int64_t bytes = sum->num_bytes();
  if (length == 0) {
    std::fill_n(sum->mutable_data(), bytes, std::byte());
    return sum;
  }
  TensorView axis_first = input;
  for (int i = axis; i > 0; --i) axis_first = axis_first.Transpose(i, i - 1);
  MUSTER_ASSIGN_OR_RETURN(Tensor terms, Widen(kernel, axis_first));
  std::byte* const first = terms.mutable_data();
  while (length > 1) {
    const int64_t half = length / 2;
    length -= half;
    kernel.combine(first, first + length * bytes, first, nullptr,
                   half * sum->num_elements());
  }
  std::copy_n(first, bytes, sum->mutable_data());
  return sum;
}

absl::Status CheckOutput(const Tensor& output, DType dtype,
                         const Shape& shape) {
  if (!output.status().ok()) return output.status();
  if (output.dtype() == dtype && output.shape() == shape)
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the output is ", ToString(output.dtype(), output.shape()),
                   ", but the result is ", ToString(dtype, shape)));
}

class AxisSum final : public Adapter {
 public:
  AxisSum(absl::Span<const Tensor> outputs, ReduceOp op)
      : outputs_(outputs.begin(), outputs.end()), op_(op) {}

  absl::Status Add(const TensorView& input, int axis, std::string& structure) {
    if (!input.status().ok()) return input.status();
    MUSTER_RETURN_IF_ERROR(collectives::CheckReduction(input.dtype(), op_));
    const auto dimensions = static_cast<int>(input.shape().size());
    if (axis < -dimensions || axis >= dimensions) {
      return absl::InvalidArgumentError(
          absl::StrCat("axis ", axis, " is out of range for ",
                       ToString(input.dtype(), input.shape())));
    }
    if (axis < 0) axis += dimensions;
    const Term term = {collectives::FindKernel(input.dtype(), op_), axis,
                       input.gpu()};
    if (!outputs_.empty()) {
      MUSTER_RETURN_IF_ERROR(CheckOutput(outputs_[terms_.size()],
                                         term.kernel->output,
                                         term.WithoutAxis(input.shape())));
    }
    absl::StrAppend(&structure, "(", NameOf(op_));
    if (input.dtype() != term.kernel->accumulator)
      absl::StrAppend(&structure, " of ", NameOf(input.dtype()));
    absl::StrAppend(&structure, " along axis ", axis, ")");
    terms_.push_back(term);
    inputs_.push_back(input);
    lengths_.push_back(input.shape()[axis]);
    return absl::OkStatus();
  }

  absl::Status Begin(absl::Span<const Tensor> outputs) override {
    outputs_.assign(outputs.begin(), outputs.end());
    for (const Tensor& output : outputs_) {
      MUSTER_RETURN_IF_ERROR(collectives::AwaitStream(output));
    }
    for (size_t i = 0; i < terms_.size(); ++i) {
      MUSTER_ASSIGN_OR_RETURN(
          inputs_[i], SumAlong(*terms_[i].kernel, inputs_[i], terms_[i].axis));
    }
    inputs_.emplace_back(lengths_);
    return absl::OkStatus();
  }

  absl::Span<const TensorView> inputs() const override { return inputs_; }

  absl::Status Finish(absl::Span<const Tensor> outputs) override {
    inputs_.clear();
    if (outputs.empty()) return absl::OkStatus();  // Not the root.
    const absl::Span<const int64_t> lengths = outputs.back().values<int64_t>();
    for (size_t i = 0; i < terms_.size(); ++i) {
      // A flexible input may have taken the others' dtype and shape.
      if (outputs[i].dtype() != terms_[i].kernel->accumulator)
        terms_[i].kernel = collectives::FindKernel(outputs[i].dtype(), op_);
      MUSTER_ASSIGN_OR_RETURN(
          const Tensor sum, Narrow(*terms_[i].kernel, outputs[i], lengths[i]));
      Tensor result(sum.mutable_data(), sum.dtype(),
                    terms_[i].WithoutAxis(sum.shape()), Strides(),
                    std::make_shared<Tensor>(sum));
      if (!outputs_.empty()) {
        MUSTER_RETURN_IF_ERROR(collectives::CopyNow(result, outputs_[i]));
        result = outputs_[i];
      } else if (terms_[i].gpu) {
        MUSTER_ASSIGN_OR_RETURN(result,
                                collectives::CloneNow(result, terms_[i].gpu));
      }
      results_.push_back(result);
    }
    return absl::OkStatus();
  }

  internal::Results results() const override { return {results_, {}}; }

 private:
  struct Term {
    Shape WithoutAxis(Shape shape) const {
      shape.erase(shape.begin() + axis);
      return shape;
    }

    const Kernel* kernel = nullptr;
    int axis = 0;
    std::optional<Gpu> gpu;
  };

  std::vector<Tensor> outputs_;
  const ReduceOp op_;
  std::vector<Term> terms_;
  std::vector<int64_t> lengths_;
  std::vector<TensorView> inputs_;
  std::vector<Tensor> results_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Adapter>> AdaptAxis(
    absl::Span<const TensorView> inputs, absl::Span<const Tensor> outputs,
    ReduceOp op, int axis, v1::Descriptor& descriptor) {
  if (op != ReduceOp::kSum && op != ReduceOp::kMean) {
    return absl::UnimplementedError(
        "only sums and means can run along an axis");
  }
  if (!outputs.empty() && outputs.size() != inputs.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("it brought ", outputs.size(), " outputs for ",
                     inputs.size(), " results"));
  }
  auto adapter = std::make_unique<AxisSum>(outputs, op);
  for (int i = 0; i < std::ssize(inputs); ++i) {
    const absl::Status status =
        adapter->Add(inputs[i], axis, *descriptor.mutable_structure());
    if (status.ok()) continue;
    if (i >= descriptor.paths_size()) return status;
    return absl::Status(status.code(), absl::StrCat(descriptor.paths(i), ": ",
                                                    status.message()));
  }
  return adapter;
}

}  // namespace muster::client
