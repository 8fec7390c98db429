// Reads and writes NumPy's .npy files, one array to a file.
//
// Everything here is thread-safe.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "client/cli/npy/output_file.h"  // IWYU pragma: export
#include "muster/tensor.h"

namespace muster::client {

// The array in a file or a pipe, aligned and in this machine's byte order. The
// result owns a copy, so what later happens to the file does not affect it. An
// array in Fortran order becomes a strided view.
//
// Returns INVALID_ARGUMENT unless the file is exactly one array of a dtype that
// muster has, and RESOURCE_EXHAUSTED for one that is too large. Errors name the
// path.
absl::StatusOr<TensorView> ReadNpy(const std::string& path);

// Writes `tensor` in row-major order, as the Write step of `file`. Returns
// INVALID_ARGUMENT for bfloat16 and float8, which the format lacks.
absl::Status WriteNpy(OutputFile& file, const TensorView& tensor);

}  // namespace muster::client
