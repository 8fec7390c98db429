// Runs a call whose inputs all rode in the roll call. Every worker works out
// the whole result by itself, so there is no second hop.

#ifndef MUSTER_COLLECTIVES_CPU_INLINE_CALL_H_
#define MUSTER_COLLECTIVES_CPU_INLINE_CALL_H_

#include <cstdint>

#include "collectives/agreement/group_view.h"
#include "collectives/base/bytes.h"
#include "collectives/engine/call.h"
#include "collectives/plan/plan.h"

namespace muster::collectives {

// The output of `rank`, which has `size` bytes.
Bytes RunInline(const GroupView& view, const Call& call, const Plan& plan,
                int rank, int64_t size);

}  // namespace muster::collectives

#endif  // MUSTER_COLLECTIVES_CPU_INLINE_CALL_H_
