// Which calls NCCL takes. Like the agreement, this depends only on what every
// worker knows, so all choose alike. The rest go to the CPU engine, by way of
// pinned host memory.

#pragma once

#include <string>

#include "collectives/agreement/descriptor.h"
#include "collectives/agreement/group_view.h"

namespace muster::collectives {

// For GroupView::why_not_nccl, once the view has its members.
std::string WhyNotNccl(const GroupView& view);

// Why NCCL cannot take a call whose descriptors agree, or else nothing. Ranks
// that have no part in the call are null in the table.
std::string WhyNotNccl(const GroupView& view, const Table& table);

// Whether it can, and the hint lets it.
bool TakesNccl(const GroupView& view, const Table& table);

}  // namespace muster::collectives
