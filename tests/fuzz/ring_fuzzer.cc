// The input is a list of moves on one ring. While they keep to the rules,
// records must arrive whole and in order. Once one has scribbled on the shared
// memory, both ends must still stay in bounds, and a corrupt ring stay corrupt.

#include <fuzzer/FuzzedDataProvider.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "proto/shm/ring.h"

namespace muster::proto {
namespace {

using Result = RingReader::Result;

enum class Move : uint8_t {
  kWrite,
  kFlush,
  kRead,
  kForgeWritten,
  kForgeRead,
  kScribble,
  kMaxValue = kScribble,
};

void Require(bool condition) {
  if (!condition) std::abort();
}

class RingFuzzer {
 public:
  explicit RingFuzzer(FuzzedDataProvider& input) : input_(input) {}

  void Run() {
    constexpr int kMostMoves = 32;
    for (int move = 0; move < kMostMoves && input_.remaining_bytes() > 0;
         ++move) {
      Make(input_.ConsumeEnum<Move>());
    }
    while (!forged_ && !unread_.empty()) {
      Require(writer_.Flush() || reader_.CanRead());
      Read();
    }
  }

 private:
  void Make(Move move) {
    forged_ |= move >= Move::kForgeWritten;
    switch (move) {
      case Move::kWrite:
        return Write();
      case Move::kFlush:
        writer_.Flush();
        return;
      case Move::kRead:
        return Read();
      case Move::kForgeWritten:
        ring_->written += Distance();
        return;
      case Move::kForgeRead:
        ring_->read += Distance();
        return;
      case Move::kScribble: {
        uint64_t at = ring_->read + Distance();
        for (const char byte : input_.ConsumeRandomLengthString(16)) {
          ring_->bytes[at++ % kRingBytes] = static_cast<std::byte>(byte);
        }
        return;
      }
    }
  }

  // Near a multiple of half the ring, or else anywhere.
  uint64_t Distance() {
    if (input_.ConsumeBool()) return input_.ConsumeIntegral<uint64_t>();
    const int64_t halves = input_.ConsumeIntegralInRange<int64_t>(-4, 4);
    return halves * (kRingBytes / 2) + input_.ConsumeIntegral<int8_t>();
  }

  void Write() {
    Record record{.message = input_.ConsumeRandomLengthString(64)};
    record.data.assign(Distance() % (2 * kRingBytes),
                       static_cast<char>(++writes_));
    writer_.Write(std::as_bytes(std::span(record.message)),
                  std::as_bytes(std::span(record.data)));
    unread_.push_back(std::move(record));
  }

  void Read() {
    const Result result = reader_.Read(record_);
    Require(result == Result::kCorrupt ? forged_ : !corrupt_);
    corrupt_ = result == Result::kCorrupt;
    if (result != Result::kRecord || forged_) return;
    Require(!unread_.empty() && record_.message == unread_.front().message &&
            record_.data == unread_.front().data);
    unread_.pop_front();
  }

  FuzzedDataProvider& input_;
  const std::unique_ptr<Ring> ring_ = std::make_unique<Ring>();
  RingWriter writer_{*ring_};
  RingReader reader_{*ring_};
  Record record_;
  std::deque<Record> unread_;
  int writes_ = 0;
  bool forged_ = false;
  bool corrupt_ = false;
};

}  // namespace
}  // namespace muster::proto

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  muster::proto::RingFuzzer(input).Run();
  return 0;
}
