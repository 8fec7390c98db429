// Bytes on their way between replicas and peers. They stay wherever they were
// found: in a replica's memory, a staging slot, or the slices of a frame.
//
// A copy shares the memory. The last copy may be dropped on any thread.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"

namespace muster::collectives {

class Bytes {
 public:
  using Piece = absl::Span<const std::byte>;

  Bytes() = default;
  // `owner` keeps this piece alive, and any that are appended.
  Bytes(Piece piece, std::shared_ptr<const void> owner);
  static Bytes Adopt(std::string text);

  void Append(Piece piece);

  int64_t size() const { return size_; }
  absl::Span<const Piece> pieces() const { return pieces_; }
  const std::shared_ptr<const void>& owner() const { return owner_; }

  // The range must lie within these bytes.
  Bytes Slice(int64_t offset, int64_t size) const;
  // The same bytes in at most one piece, copied if they were in several.
  Bytes Flatten() const;
  // A copy in one piece. Bytes that must wait are copied out of a link's
  // receive buffers, which may be far larger.
  Bytes Copy() const;
  // The first piece. After Flatten, that is all of them.
  const std::byte* data() const {
    return pieces_.empty() ? nullptr : pieces_.front().data();
  }
  void CopyTo(std::byte* target) const;

 private:
  absl::InlinedVector<Piece, 1> pieces_;
  int64_t size_ = 0;
  std::shared_ptr<const void> owner_;
};

// Contiguous memory that is being written, and then becomes Bytes.
struct Buffer {
  // Heap memory with unspecified contents.
  static Buffer Allocate(int64_t size);

  Bytes Seal() && {
    return {{data, static_cast<size_t>(size)}, std::move(owner)};
  }

  std::byte* data = nullptr;
  int64_t size = 0;
  std::shared_ptr<const void> owner;
};

// Reads Bytes from front to back. They must outlive it, and it must not be
// asked for more than remains.
class ByteReader {
 public:
  explicit ByteReader(const Bytes& bytes) : pieces_(bytes.pieces()) {}

  // The next `size` bytes: where they lie if one piece holds them, and
  // otherwise joined in `spare`.
  const std::byte* Next(int64_t size, std::byte* spare);
  void Read(std::byte* target, int64_t size);
  // Up to `most` bytes, ending where the current piece does.
  Bytes::Piece Take(int64_t most);
  // The bytes left in the current piece.
  int64_t contiguous() const;

 private:
  absl::Span<const Bytes::Piece> pieces_;
  size_t offset_ = 0;  // Into pieces_.front().
};

}  // namespace muster::collectives
