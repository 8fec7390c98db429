// The memory of tensors that muster allocates on the host. Thread-safe.

#pragma once

#include <cstddef>
#include <memory>

namespace muster::collectives {

// Aligned and uninitialised, or null if there is none to be had.
std::shared_ptr<void> AllocateOnHost(size_t bytes);

}  // namespace muster::collectives
