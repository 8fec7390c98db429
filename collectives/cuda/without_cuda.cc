// Takes the place of cuda_library.cc in a build without CUDA's headers.

#include "collectives/cuda/cuda_library.h"

namespace muster::collectives {

absl::StatusOr<const Cuda*> LoadCuda() {
  return absl::FailedPreconditionError(
      "Cannot use a GPU: muster was built without the CUDA Toolkit.");
}

}  // namespace muster::collectives
