#include "tests/support/sum.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/tensor/tensor_copy.h"
#include "tests/support/waiting.h"

namespace muster::test {

Tensor Allocate(Group& group, Memory memory, Shape shape, DType dtype) {
  return (memory == Memory::kShared
              ? group.Empty(std::move(shape), dtype)
              : Tensor::Empty(std::move(shape), dtype, group.gpu()))
      .value();
}

Tensor OnHost(const Tensor& tensor) {
  return tensor.gpu() ? Tensor::CopyOf(tensor).value() : tensor;
}

void Fill(const Tensor& tensor, absl::FunctionRef<void(const Tensor&)> write) {
  if (!tensor.gpu()) return write(tensor);
  const Tensor values = Tensor::Empty(tensor.shape(), tensor.dtype()).value();
  write(values);
  Require(collectives::CopyNow(values, tensor).ok(), "a copy to the GPU");
}

Sum::Sum(Group& group, int64_t count, const CallOptions& options, Memory memory)
    : salt_(count * 31 + group.epoch() * 1009 + options.key.value_or(0)),
      weight_(group.rank() + 1),
      total_weight_(group.size() * (group.size() + 1) / 2),
      input_(Allocate(group, memory, {count}, DType::kUInt32)),
      output_(Allocate(group, memory, {count}, DType::kUInt32)),
      future_(Start(group, options)) {}

absl::Status Sum::Wait() const {
  if (absl::Status status = future_.Wait(); !status.ok()) return status;
  const Tensor terms = OnHost(input_);
  const Tensor sums = OnHost(output_);
  const uint32_t* input = terms.values<uint32_t>().data();
  const uint32_t* output = sums.values<uint32_t>().data();
  for (int64_t i = 0, count = input_.num_elements(); i < count; ++i) {
    const uint32_t term = Term(i);
    if (input[i] != term * weight_ || output[i] != term * total_weight_) {
      return absl::DataLossError(
          absl::StrCat("Element ", i, " of ", count, " went from ", input[i],
                       " to ", output[i], ", not from ", term * weight_, " to ",
                       term * total_weight_));
    }
  }
  return absl::OkStatus();
}

uint32_t Sum::Term(int64_t index) const {
  return static_cast<uint32_t>(index) * 2654435761U + salt_;
}

Future<Tensor> Sum::Start(Group& group, const CallOptions& options) {
  Fill(input_, [this](const Tensor& terms) {
    uint32_t* input = terms.mutable_values<uint32_t>().data();
    for (int64_t i = 0, count = terms.num_elements(); i < count; ++i) {
      input[i] = Term(i) * weight_;
    }
  });
  return group.AllReduceAsync(input_, {.out = output_,
                                       .name = options.name,
                                       .key = options.key,
                                       .timeout = options.timeout});
}

}  // namespace muster::test
