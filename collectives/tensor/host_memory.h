// The memory of tensors that muster allocates on the host. Thread-safe.

#ifndef MUSTER_COLLECTIVES_TENSOR_HOST_MEMORY_H_
#define MUSTER_COLLECTIVES_TENSOR_HOST_MEMORY_H_

#include <cstddef>
#include <memory>

namespace muster::collectives {

// Aligned and uninitialised, or null if there is none to be had.
std::shared_ptr<void> AllocateOnHost(size_t bytes);

}  // namespace muster::collectives

#endif  // MUSTER_COLLECTIVES_TENSOR_HOST_MEMORY_H_
