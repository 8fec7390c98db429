#include "collectives/base/bytes.h"

#include <algorithm>
#include <cstring>

namespace muster::collectives {

Bytes::Bytes(Piece piece, std::shared_ptr<const void> owner)
    : owner_(std::move(owner)) {
  Append(piece);
}

Bytes Bytes::Adopt(std::string text) {
  auto owner = std::make_shared<const std::string>(std::move(text));
  const Piece piece(reinterpret_cast<const std::byte*>(owner->data()),
                    owner->size());
  return {piece, std::move(owner)};
}

void Bytes::Append(Piece piece) {
  if (piece.empty()) return;
  pieces_.push_back(piece);
  size_ += static_cast<int64_t>(piece.size());
}

Bytes Bytes::Slice(int64_t offset, int64_t size) const {
  ByteReader reader(*this);
  while (offset > 0) offset -= static_cast<int64_t>(reader.Take(offset).size());
  Bytes slice({}, owner_);
  while (slice.size() < size) slice.Append(reader.Take(size - slice.size()));
  return slice;
}

Bytes Bytes::Flatten() const { return pieces_.size() <= 1 ? *this : Copy(); }

Bytes Bytes::Copy() const {
  Buffer flat = Buffer::Allocate(size_);
  CopyTo(flat.data);
  return std::move(flat).Seal();
}

void Bytes::CopyTo(std::byte* target) const {
  ByteReader(*this).Read(target, size_);
}

Buffer Buffer::Allocate(int64_t size) {
  std::shared_ptr<std::byte[]> memory(new std::byte[size]);
  return {.data = memory.get(), .size = size, .owner = std::move(memory)};
}

const std::byte* ByteReader::Next(int64_t size, std::byte* spare) {
  if (size > 0 && contiguous() >= size) return Take(size).data();
  Read(spare, size);
  return spare;
}

void ByteReader::Read(std::byte* target, int64_t size) {
  while (size > 0) {
    const Bytes::Piece piece = Take(size);
    std::memcpy(target, piece.data(), piece.size());
    target += piece.size();
    size -= static_cast<int64_t>(piece.size());
  }
}

Bytes::Piece ByteReader::Take(int64_t most) {
  const Bytes::Piece piece = pieces_.front().subspan(offset_, most);
  offset_ += piece.size();
  if (offset_ == pieces_.front().size()) {
    pieces_.remove_prefix(1);
    offset_ = 0;
  }
  return piece;
}

int64_t ByteReader::contiguous() const {
  return pieces_.empty()
             ? 0
             : static_cast<int64_t>(pieces_.front().size() - offset_);
}

}  // namespace muster::collectives
