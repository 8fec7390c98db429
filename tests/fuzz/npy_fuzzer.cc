// Any bytes must give an error, or a valid array that is safe to read and whose
// header survives being written and parsed again.

#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "absl/status/statusor.h"
#include "client/cli/npy/npy.h"
#include "client/cli/npy/npy_header.h"
#include "muster/tensor.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace client = muster::client;
  const absl::StatusOr<muster::TensorView> array = client::ParseNpy(
      {reinterpret_cast<const std::byte*>(data), size}, nullptr);
  if (!array.ok()) return 0;
  if (!muster::Tensor::CopyOf(*array).ok()) std::abort();

  const absl::StatusOr<client::NpyHeader> header = client::ParseNpyHeader(
      client::FormatNpyHeader(array->dtype(), array->shape()).value());
  if (!header.ok() || header->dtype != array->dtype() ||
      header->shape != array->shape()) {
    std::abort();
  }
  return 0;
}
