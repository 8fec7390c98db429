// Takes the place of nccl_library.cc in a build without NCCL's header.

#include "collectives/nccl/nccl_library.h"

namespace muster::collectives {

absl::StatusOr<const Nccl*> LoadNccl() {
  return absl::FailedPreconditionError("muster was built without nccl.h");
}

}  // namespace muster::collectives
