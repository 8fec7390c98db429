#include "client/cli/npy/npy.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "client/cli/npy/npy_header.h"
#include "collectives/base/status_macros.h"
#include "collectives/tensor/shape.h"
#include "collectives/tensor/strided_copy.h"
#include "muster/dtype.h"

namespace muster::client {
namespace {

absl::Status LastError() {
  const int error = errno;
  return {absl::ErrnoToStatusCode(error),
          absl::StrCat(std::generic_category().message(error), ".")};
}

absl::Status CheckDataBytes(const NpyHeader& header, int64_t actual) {
  if (actual == header.data_bytes) return absl::OkStatus();
  const std::string expected =
      absl::StrCat(header.data_bytes, " bytes of data for ",
                   collectives::ToString(header.dtype, header.shape));
  if (actual < header.data_bytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "it is truncated: expected ", expected, ", found ", actual, "."));
  }
  return absl::InvalidArgumentError(
      absl::StrCat("it has trailing bytes after the ", expected,
                   ". If it holds several arrays, save each to its own file."));
}

// The size of one real number: the unit of byte order.
int64_t PartBytes(DType dtype) {
  const bool complex =
      dtype == DType::kComplex64 || dtype == DType::kComplex128;
  return SizeOf(dtype) / (complex ? 2 : 1);
}

// The array whose bytes, as the file has them, are in `storage`.
TensorView Adopt(const NpyHeader& header, const Tensor& storage) {
  if (header.swapped) {
    const int64_t part = PartBytes(header.dtype);
    std::byte* data = storage.mutable_data();
    for (int64_t at = 0; at < header.data_bytes; at += part) {
      std::reverse(data + at, data + at + part);
    }
  }
  Strides strides;
  if (header.fortran_order) {
    int64_t stride = SizeOf(header.dtype);
    for (const int64_t size : header.shape) {
      strides.push_back(stride);
      stride *= size;
    }
  }
  return {storage.data(), header.dtype, header.shape, strides,
          std::make_shared<Tensor>(storage)};
}

// Reads `size` bytes, or fewer at the end of the file, and says how many.
absl::StatusOr<int64_t> ReadUpTo(int file, void* to, int64_t size) {
  int64_t total = 0;
  while (total < size) {
    const ssize_t count = read(file, static_cast<std::byte*>(to) + total,
                               static_cast<size_t>(size - total));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return LastError();
    if (count > 0) total += count;
  }
  return total;
}

// Grows `text` to `size` bytes, or fewer at the end of the file.
absl::Status ReadMore(int file, size_t size, std::string& text) {
  const size_t had = text.size();
  text.resize(size);
  const absl::StatusOr<int64_t> count =
      ReadUpTo(file, text.data() + had, static_cast<int64_t>(size - had));
  text.resize(had + static_cast<size_t>(count.value_or(0)));
  return count.status();
}

absl::StatusOr<NpyHeader> ReadHeader(int file) {
  std::string text;
  MUSTER_RETURN_IF_ERROR(ReadMore(file, kNpyPrefixBytes, text));
  MUSTER_ASSIGN_OR_RETURN(const size_t size, NpyHeaderBytes(text));
  MUSTER_RETURN_IF_ERROR(ReadMore(file, size, text));
  return ParseNpyHeader(text);
}

absl::StatusOr<TensorView> ReadArray(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY);
  if (file < 0) return LastError();
  const absl::Cleanup close_file = [file] { close(file); };
  struct stat info = {};
  if (fstat(file, &info) != 0) return LastError();
  if (S_ISDIR(info.st_mode)) {
    return absl::InvalidArgumentError("it is a directory.");
  }
  MUSTER_ASSIGN_OR_RETURN(const NpyHeader header, ReadHeader(file));

  // A pipe has no size to check, but pages that it never fills cost nothing.
  if (S_ISREG(info.st_mode)) {
    MUSTER_RETURN_IF_ERROR(
        CheckDataBytes(header, info.st_size - header.header_bytes));
  }
  MUSTER_ASSIGN_OR_RETURN(const Tensor storage,
                          Tensor::Empty(header.shape, header.dtype));
  MUSTER_ASSIGN_OR_RETURN(
      const int64_t count,
      ReadUpTo(file, storage.mutable_data(), header.data_bytes));
  std::byte next = {};
  MUSTER_ASSIGN_OR_RETURN(
      const int64_t extra,
      ReadUpTo(file, &next, count == header.data_bytes ? 1 : 0));
  MUSTER_RETURN_IF_ERROR(CheckDataBytes(header, count + extra));
  return Adopt(header, storage);
}

}  // namespace

absl::StatusOr<TensorView> ReadNpy(const std::string& path) {
  absl::StatusOr<TensorView> array = ReadArray(path);
  if (array.ok()) return array;
  return absl::Status(
      array.status().code(),
      absl::StrCat("Cannot read ", path, ": ", array.status().message()));
}

absl::Status WriteNpy(OutputFile& file, const TensorView& tensor) {
  const absl::StatusOr<std::string> header =
      tensor.status().ok() ? FormatNpyHeader(tensor.dtype(), tensor.shape())
                           : tensor.status();
  if (!header.ok()) {
    return {header.status().code(),
            absl::StrCat("Cannot write ", file.path(), ": ",
                         header.status().message())};
  }
  constexpr int64_t kPackedBytes = int64_t{4} << 20;
  std::vector<std::byte> packed;
  bool header_sent = false;
  int64_t offset = 0;
  return file.Write([&]() -> absl::Span<const std::byte> {
    if (!std::exchange(header_sent, true)) {
      return {reinterpret_cast<const std::byte*>(header->data()),
              header->size()};
    }
    const int64_t left = tensor.num_bytes() - offset;
    if (tensor.contiguous()) {
      offset += left;
      return {tensor.data(), static_cast<size_t>(left)};
    }
    packed.resize(static_cast<size_t>(std::min(left, kPackedBytes)));
    collectives::Pack(tensor, offset, absl::MakeSpan(packed));
    offset += static_cast<int64_t>(packed.size());
    return packed;
  });
}

}  // namespace muster::client
