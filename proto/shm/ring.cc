#include "proto/shm/ring.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace muster::proto {
namespace {

static_assert(std::endian::native == std::endian::little);

using Sizes = std::array<uint32_t, 2>;

}  // namespace

void RingWriter::Write(std::span<const std::byte> message,
                       std::span<const std::byte> data) {
  const Sizes sizes = {static_cast<uint32_t>(message.size()),
                       static_cast<uint32_t>(data.size())};
  Append(std::as_bytes(std::span(sizes)));
  Append(message);
  Append(data);
}

bool RingWriter::Flush() {
  if (backlog() > 0) {
    // Raised before looking for room: the reader frees room and then looks at
    // the flag, so one of the two sees what the other did.
    ring_.blocked.store(1);
    backlog_sent_ +=
        Put(std::as_bytes(std::span(backlog_)).subspan(backlog_sent_));
    if (backlog_sent_ > backlog_.size() / 2) {
      backlog_ = backlog_.substr(std::exchange(backlog_sent_, 0));
    }
    if (backlog() == 0) ring_.blocked.store(0);
  }
  if (published_ == position_) return false;
  ring_.written.store(published_ = position_);
  return true;
}

bool RingWriter::CanFlush() const {
  return published_ != position_ || (backlog() > 0 && Room() > 0);
}

size_t RingWriter::Room() const {
  // A reader that claims an impossible position gets nothing more.
  const uint64_t unread = position_ - ring_.read.load();
  return unread < kRingBytes ? kRingBytes - unread : 0;
}

size_t RingWriter::Put(std::span<const std::byte> bytes) {
  const size_t size = std::min(bytes.size(), Room());
  if (size == 0) return 0;
  const size_t start = position_ % kRingBytes;
  const size_t before_end = std::min(size, kRingBytes - start);
  std::memcpy(&ring_.bytes[start], bytes.data(), before_end);
  std::memcpy(ring_.bytes.data(), bytes.data() + before_end, size - before_end);
  position_ += size;
  return size;
}

void RingWriter::Append(std::span<const std::byte> bytes) {
  if (backlog() == 0) bytes = bytes.subspan(Put(bytes));
  if (bytes.empty()) return;
  backlog_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

RingReader::Result RingReader::Read(Record& record) {
  const uint64_t written = ring_.written.load();
  corrupt_ |= written - position_ > kRingBytes;
  if (corrupt_) return Result::kCorrupt;
  if (written == position_) return Result::kEmpty;

  bool whole = Fill(sizes_, sizeof(Sizes), written);
  if (whole) {
    Sizes sizes;
    std::memcpy(sizes.data(), sizes_.data(), sizeof(sizes));
    corrupt_ = std::max(sizes[0], sizes[1]) > kMaxRecordPartBytes;
    if (corrupt_) return Result::kCorrupt;
    whole = Fill(partial_.message, sizes[0], written) &&
            Fill(partial_.data, sizes[1], written);
  }
  ring_.read.store(position_);
  if (!whole) return Result::kEmpty;
  std::swap(record, partial_);
  sizes_.clear();
  partial_.message.clear();
  partial_.data.clear();
  return Result::kRecord;
}

bool RingReader::Fill(std::string& part, size_t size, uint64_t written) {
  while (part.size() < size && position_ != written) {
    const size_t start = position_ % kRingBytes;
    const size_t count = std::min<uint64_t>(
        {size - part.size(), written - position_, kRingBytes - start});
    part.append(reinterpret_cast<const char*>(&ring_.bytes[start]), count);
    position_ += count;
  }
  return part.size() == size;
}

}  // namespace muster::proto
