// A pipe of records through memory that two processes share.
//
// One side writes and the other reads, each from one thread at a time. Neither
// trusts the memory: each keeps its own position to itself, checks the other's,
// and looks at a record only after copying it out.
//
// A record is two little-endian 32-bit sizes, a message, and that message's
// data. It may be longer than the ring.

#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace muster::proto {

inline constexpr size_t kRingBytes = size_t{512} << 10;
// Of a message, and of its data.
inline constexpr size_t kMaxRecordPartBytes = size_t{64} << 20;

// All zeros is an empty ring.
struct Ring {
  // The numbers of bytes that have ever been written, and read.
  alignas(64) std::atomic<uint64_t> written;
  alignas(64) std::atomic<uint64_t> read;
  // Whether the writer waits for room, and so wants to be woken.
  alignas(64) std::atomic<uint32_t> blocked;
  alignas(64) std::array<std::byte, kRingBytes> bytes;
};

static_assert(std::atomic<uint64_t>::is_always_lock_free);

class RingWriter {
 public:
  explicit RingWriter(Ring& ring) : ring_(ring) {}

  // Never blocks: what does not fit waits in this process for a later Flush.
  // The reader may see nothing of the record before that.
  void Write(std::span<const std::byte> message,
             std::span<const std::byte> data);

  // Returns whether there is anything new for the reader.
  bool Flush();

  // Whether a Flush would do anything.
  bool CanFlush() const;
  size_t backlog() const { return backlog_.size() - backlog_sent_; }

 private:
  size_t Room() const;
  size_t Put(std::span<const std::byte> bytes);
  void Append(std::span<const std::byte> bytes);

  Ring& ring_;
  uint64_t position_ = 0;
  uint64_t published_ = 0;
  std::string backlog_;
  size_t backlog_sent_ = 0;
};

struct Record {
  std::string message;
  std::string data;
};

class RingReader {
 public:
  enum class Result : uint8_t { kRecord, kEmpty, kCorrupt };

  explicit RingReader(Ring& ring) : ring_(ring) {}

  // Fills `record` if a whole one has arrived. A corrupt ring stays so.
  Result Read(Record& record);

  // Whether a Read would find any bytes.
  bool CanRead() const { return ring_.written.load() != position_; }
  // After reading: whether the writer must be woken to use the room.
  bool writer_blocked() const { return ring_.blocked.load() != 0; }

 private:
  // Appends to `part` until it has `size` bytes, and returns whether it has.
  bool Fill(std::string& part, size_t size, uint64_t written);

  Ring& ring_;
  uint64_t position_ = 0;
  bool corrupt_ = false;
  std::string sizes_;
  Record partial_;
};

}  // namespace muster::proto
