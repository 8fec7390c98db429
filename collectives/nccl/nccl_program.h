// A plan as one rank runs it over NCCL: copies that pack and pad, one group of
// NCCL calls, and copies that trim and unpack, all on its GPU. Making one
// touches no GPU.
//
// Which calls are made, and with what counts, follows from the plan alone, so
// it is the same on every rank. Only the copies depend on where the rank's
// tensors lie: those that NCCL can use in place need none.

#pragma once

#include <cstdint>
#include <vector>

#include "collectives/nccl/gpu_space.h"
#include "collectives/nccl/nccl_library.h"
#include "collectives/plan/plan.h"

namespace muster::collectives {

struct NcclProgram {
  std::vector<GpuCopy> before;
  std::vector<NcclOp> ops;
  std::vector<GpuCopy> after;
  // How much it uses from `scratch` on.
  int64_t scratch_bytes = 0;
};

// For a plan of Path::kNccl, or of a pair, in a group of `size`.
NcclProgram MakeNcclProgram(const Plan& plan, ReduceOp op, int rank, int size,
                            const GpuTensors& tensors, Address scratch);

}  // namespace muster::collectives
