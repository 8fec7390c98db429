// Any bytes must give an error, or a valid array that is safe to read and whose
// header survives being written and parsed again.

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "absl/status/statusor.h"
#include "client/cli/npy/npy.h"
#include "client/cli/npy/npy_header.h"
#include "muster/tensor.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace client = muster::client;
  static const int file = memfd_create("npy", MFD_CLOEXEC);
  if (ftruncate(file, 0) != 0 ||
      pwrite(file, data, size, 0) != static_cast<ssize_t>(size)) {
    std::abort();
  }
  const absl::StatusOr<muster::TensorView> array =
      client::ReadNpy("/proc/self/fd/" + std::to_string(file));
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
