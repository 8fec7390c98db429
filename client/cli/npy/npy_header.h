// The header of a .npy file: a magic string, a version, a length, and then the
// text of a Python dictionary, such as
//
//   {'descr': '<f4', 'fortran_order': False, 'shape': (4, 16), }
//
// These are pure functions. Their errors give a cause that reads on from
// "Cannot read x.npy: ".

#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "muster/dtype.h"
#include "muster/tensor.h"

namespace muster::client {

struct NpyHeader {
  DType dtype = DType::kFloat32;
  Shape shape;
  bool fortran_order = false;
  // Whether the byte order is the opposite of this machine's.
  bool swapped = false;
  // The sizes of the whole header, and of the elements that follow it.
  int64_t header_bytes = 0;
  int64_t data_bytes = 0;
};

// This much of a file tells the size of its header, and every header is longer.
inline constexpr size_t kNpyPrefixBytes = 12;

// The size of the whole header, from at least the prefix of a file or, if the
// file is shorter, all of it.
absl::StatusOr<size_t> NpyHeaderBytes(absl::string_view start);

// Parses formats 1 to 3. Ignores whatever follows the header in `start`.
absl::StatusOr<NpyHeader> ParseNpyHeader(absl::string_view start);

// The header for a valid shape, in row-major order and this machine's byte
// order.
absl::StatusOr<std::string> FormatNpyHeader(DType dtype, const Shape& shape);

}  // namespace muster::client
