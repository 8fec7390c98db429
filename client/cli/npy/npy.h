// Reads and writes NumPy's .npy files, one array to a file.
//
// Everything here is thread-safe.

#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/cli/npy/output_file.h"  // IWYU pragma: export
#include "muster/tensor.h"

namespace muster::client {

// The array in `bytes`, aligned and in this machine's byte order. Where `bytes`
// is both already, the result points into it and holds `owner`. An array in
// Fortran order becomes a strided view.
//
// Returns INVALID_ARGUMENT unless `bytes` is exactly one array of a dtype that
// muster has, and RESOURCE_EXHAUSTED for one that is too large.
absl::StatusOr<TensorView> ParseNpy(absl::Span<const std::byte> bytes,
                                    std::shared_ptr<const void> owner);

// The same for a file or a pipe. The result owns a copy, so what later happens
// to the file does not affect it. Errors name the path.
absl::StatusOr<TensorView> ReadNpy(const std::string& path);

// Writes `tensor` in row-major order, with the guarantees of an OutputFile.
// CheckWritable finds a bad path ahead of time. Returns INVALID_ARGUMENT for
// bfloat16 and float8, which the format lacks.
absl::Status WriteNpy(const std::string& path, const TensorView& tensor);
// The same as the Write step of `file`.
absl::Status WriteNpy(OutputFile& file, const TensorView& tensor);

}  // namespace muster::client
