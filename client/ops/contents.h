// What a replica finds out by reading a whole tensor. One on a GPU is copied to
// the host for that. Thread-safe.

#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "muster/tensor.h"

namespace muster::client {

// XXH3's 64 bits of its bytes in row-major order.
absl::StatusOr<uint64_t> DigestOf(const TensorView& tensor);

// "a NaN at [3,1]" or "an infinity at [0]", for the first element that is
// either.
absl::StatusOr<std::optional<std::string>> FindNonFinite(
    const TensorView& tensor);

}  // namespace muster::client
