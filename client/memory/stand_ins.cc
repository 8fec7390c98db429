#include "client/memory/stand_ins.h"

#include <cstring>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "collectives/base/status_macros.h"
#include "collectives/tensor/tensor_copy.h"

namespace muster::client {
namespace {

absl::StatusOr<Tensor> ContiguousOnHost(const Tensor& tensor) {
  if (tensor.contiguous() && !tensor.gpu()) return tensor;
  return collectives::CloneNow(tensor);
}

}  // namespace

StandIns::StandIns(absl::Span<const Tensor> given,
                   std::vector<Unwritten> unwritten, bool exact)
    : given_(given.begin(), given.end()),
      unwritten_(std::move(unwritten)),
      exact_(exact),
      outputs_(given_) {}

absl::Status StandIns::Allocate() {
  for (const Unwritten& each : unwritten_) {
    Tensor& output = outputs_[each.output];
    MUSTER_ASSIGN_OR_RETURN(
        output, Tensor::Empty(output.shape(), output.dtype(), output.gpu()));
  }
  return absl::OkStatus();
}

absl::Status StandIns::Check() const {
  for (const auto& [output, repeats] : unwritten_) {
    if (!exact_ || !repeats) continue;
    MUSTER_ASSIGN_OR_RETURN(const Tensor first,
                            ContiguousOnHost(outputs_[*repeats]));
    MUSTER_ASSIGN_OR_RETURN(const Tensor second,
                            ContiguousOnHost(outputs_[output]));
    if (std::memcmp(first.data(), second.data(), first.num_bytes()) != 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          "outputs ", *repeats, " and ", output,
          " are one tensor, but their results differ; give each result an "
          "output of its own"));
    }
  }
  return absl::OkStatus();
}

}  // namespace muster::client
