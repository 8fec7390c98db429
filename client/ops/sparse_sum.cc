#include "client/ops/sparse_sum.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "client/ops/accumulators.h"
#include "client/ops/arithmetic.h"
#include "collectives/base/errors.h"
#include "collectives/base/status_macros.h"
#include "collectives/kernels/kernels.h"
#include "collectives/tensor/shape.h"
#include "collectives/tensor/tensor_copy.h"

namespace muster::client {
namespace {

using collectives::Invalid;
using collectives::Kernel;
using collectives::ToString;

absl::Status CheckShapes(const IndexedSlices& slices) {
  const auto& [values, indices, dense_shape] = slices;
  if (!values.status().ok()) return values.status();
  if (!indices.status().ok()) return indices.status();
  if ((indices.dtype() != DType::kInt32 && indices.dtype() != DType::kInt64) ||
      indices.shape().size() != 1) {
    return Invalid("the indices are ",
                   ToString(indices.dtype(), indices.shape()),
                   ", and must be a vector of int32 or int64");
  }
  if (values.shape().empty() || values.shape()[0] != indices.shape()[0]) {
    return Invalid("there are ", indices.shape()[0], " indices for the values ",
                   ToString(values.dtype(), values.shape()));
  }
  if (dense_shape.empty() || dense_shape[0] < 0 ||
      !std::equal(dense_shape.begin() + 1, dense_shape.end(),
                  values.shape().begin() + 1, values.shape().end())) {
    return Invalid("the values ", ToString(values.dtype(), values.shape()),
                   " are no rows of the dense shape [",
                   absl::StrJoin(dense_shape, ","), "]");
  }
  return absl::OkStatus();
}

// A copy as int64, so that the caller cannot change them once they are checked.
absl::StatusOr<Tensor> CheckedIndices(const IndexedSlices& slices) {
  MUSTER_ASSIGN_OR_RETURN(Tensor indices, Tensor::CopyOf(slices.indices));
  if (indices.dtype() == DType::kInt32) {
    const Tensor narrow = indices;
    MUSTER_ASSIGN_OR_RETURN(indices,
                            Tensor::Empty(narrow.shape(), DType::kInt64));
    std::copy_n(narrow.values<int32_t>().begin(), narrow.num_elements(),
                indices.mutable_values<int64_t>().begin());
  }
  for (const int64_t index : indices.values<int64_t>()) {
    if (index < 0 || index >= slices.dense_shape[0]) {
      return Invalid("the index ", index,
                     " is out of range for the dense shape [",
                     absl::StrJoin(slices.dense_shape, ","), "]");
    }
  }
  return indices;
}

// One sparse tensor of the call.
struct Part {
  // Adds a mask of the rows that it has, and then its dense form.
  absl::Status AddDense(TensorSpace<TensorView>& inputs) const {
    const absl::StatusOr<Tensor> mask =
        Zeros({slices.dense_shape[0]}, DType::kBool);
    const absl::StatusOr<Tensor> dense =
        Zeros(slices.dense_shape, kernel->accumulator);
    const absl::StatusOr<Tensor> rows = Widen(*kernel, slices.values);
    for (const auto* tensor : {&mask, &dense, &rows}) {
      if (!tensor->ok()) return tensor->status();
    }
    const int64_t width =
        dense->num_elements() / std::max<int64_t>(slices.dense_shape[0], 1);
    const int64_t bytes = width * SizeOf(kernel->accumulator);
    const std::byte* row = rows->data();
    for (const int64_t index : slices.indices.values<int64_t>()) {
      std::byte* sum = dense->mutable_data() + index * bytes;
      kernel->combine(sum, row, sum, nullptr, width);
      mask->mutable_data()[index] = std::byte(1);
      row += bytes;
    }
    inputs.Add(*mask);
    inputs.Add(*dense);
    return absl::OkStatus();
  }

  // These two turn the call's pair of outputs into the result.
  absl::Status TakeDense(const Tensor& mask, const Tensor& sums, int replicas) {
    const std::byte* const present = mask.data();
    const int64_t rows = mask.num_elements();
    MUSTER_ASSIGN_OR_RETURN(
        const Tensor indices,
        Tensor::Empty({rows - std::count(present, present + rows, std::byte())},
                      DType::kInt64));
    const int64_t bytes = sums.num_bytes() / std::max<int64_t>(rows, 1);
    int64_t kept = 0;
    for (int64_t row = 0; row < rows; ++row) {
      if (present[row] == std::byte()) continue;
      if (kept < row)
        std::copy_n(sums.data() + row * bytes, bytes,
                    sums.mutable_data() + kept * bytes);
      indices.mutable_values<int64_t>()[kept++] = row;
    }
    return Take(indices, Narrow(*kernel, sums.Slice(0, 0, kept), replicas));
  }

  absl::Status TakeRows(const Tensor& indices, const Tensor& values,
                        ReduceOp op, int replicas) {
    if (op == ReduceOp::kSum) return Take(indices, values);
    absl::StatusOr<Tensor> rows =
        values.gpu() ? collectives::CloneNow(values) : values;
    if (rows.ok() && kernel->widen != nullptr) rows = Widen(*kernel, *rows);
    if (rows.ok()) rows = Narrow(*kernel, *rows, replicas);
    if (rows.ok() && values.gpu())
      rows = collectives::CloneNow(*rows, values.gpu());
    return Take(indices, rows);
  }

  absl::Status Take(const Tensor& indices,
                    const absl::StatusOr<Tensor>& values) {
    if (!values.ok()) return values.status();
    slices.indices = indices;
    slices.values = *values;
    return absl::OkStatus();
  }

  const Kernel* kernel = nullptr;
  IndexedSlices slices;  // The input, and then the result.
  bool densified = false;
};

class SparseSum final : public Adapter {
 public:
  SparseSum(absl::Span<const TensorView> dense, ReduceOp op, int replicas)
      : op_(op),
        replicas_(replicas),
        num_dense_(dense.size()),
        inputs_(dense.begin(), dense.end()) {}

  absl::Status Add(const IndexedSlices& slices) {
    MUSTER_RETURN_IF_ERROR(CheckShapes(slices));
    MUSTER_RETURN_IF_ERROR(
        collectives::CheckReduction(slices.values.dtype(), op_));
    given_.push_back(slices);
    inputs_.push_back(slices.values);
    return absl::OkStatus();
  }

  absl::Span<const IndexedSlices> sparse() const override { return given_; }

  absl::Status Begin(absl::Span<const Tensor> /*outputs*/) override {
    inputs_.resize(num_dense_);
    for (const IndexedSlices& slices : std::exchange(given_, {})) {
      absl::StatusOr<Tensor> indices = CheckedIndices(slices);
      if (indices.ok() && slices.values.gpu())
        indices = collectives::CloneNow(*indices, slices.values.gpu());
      if (!indices.ok()) return indices.status();
      parts_.push_back({collectives::FindKernel(slices.values.dtype(), op_),
                        {slices.values, *indices, slices.dense_shape}});
      inputs_.push_back(*indices);
      inputs_.push_back(slices.values);
    }
    return absl::OkStatus();
  }

  absl::Span<const TensorView> inputs() const override { return inputs_; }

  absl::Status Densify(absl::Span<const bool> densified,
                       TensorSpace<TensorView>& inputs) override {
    if (densified.size() != parts_.size()) {
      return absl::InternalError("the daemon miscounted the sparse tensors");
    }
    inputs = {};
    for (size_t i = 0; i < num_dense_; ++i) inputs.Add(inputs_[i]);
    for (size_t i = 0; i < parts_.size(); ++i) {
      parts_[i].densified = densified[i];
      if (!densified[i]) continue;
      MUSTER_RETURN_IF_ERROR(parts_[i].AddDense(inputs));
    }
    for (const Part& part : parts_) {
      if (part.densified) continue;
      inputs.Add(part.slices.indices);
      inputs.Add(part.slices.values);
    }
    return absl::OkStatus();
  }

  absl::Status Finish(absl::Span<const Tensor> outputs) override {
    // Freeing GPU memory here would wait for the GPU, under the lock.
    std::erase_if(inputs_,
                  [](const TensorView& input) { return !input.gpu(); });
    dense_.assign(outputs.begin(), outputs.begin() + num_dense_);
    const Tensor* pair = &outputs[num_dense_];
    for (Part& part : parts_) {
      MUSTER_RETURN_IF_ERROR(
          part.densified ? part.TakeDense(pair[0], pair[1], replicas_)
                         : part.TakeRows(pair[0], pair[1], op_, replicas_));
      sparse_.push_back(std::move(part.slices));
      pair += 2;
    }
    return absl::OkStatus();
  }

  internal::Results results() const override { return {dense_, sparse_}; }

 private:
  const ReduceOp op_;
  const int replicas_;
  const size_t num_dense_;
  std::vector<TensorView> inputs_;
  std::vector<IndexedSlices> given_;
  std::vector<Part> parts_;
  std::vector<Tensor> dense_;
  std::vector<IndexedSlices> sparse_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Adapter>> AdaptSparse(
    const internal::Leaves& leaves, ReduceOp op, int replicas) {
  if (op != ReduceOp::kSum && op != ReduceOp::kMean) {
    return absl::UnimplementedError(
        "sparse input can only be summed or averaged");
  }
  auto adapter = std::make_unique<SparseSum>(leaves.dense, op, replicas);
  for (const IndexedSlices& slices : leaves.sparse) {
    MUSTER_RETURN_IF_ERROR(adapter->Add(slices));
  }
  return adapter;
}

}  // namespace muster::client
