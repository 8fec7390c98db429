// The ring on one thread. tests/sim/threads_test.cc runs it on two.

#include "proto/shm/ring.h"

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>

namespace muster::proto {
namespace {

class RingTest : public testing::Test {
 protected:
  using Result = RingReader::Result;

  // No period that divides the ring's size.
  static std::string Pattern(size_t size, size_t salt) {
    std::string text(size, '\0');
    for (size_t i = 0; i < size; ++i) {
      text[i] = static_cast<char>((i + salt) % 251);
    }
    return text;
  }

  void Write(const std::string& message, const std::string& data = "") {
    writer_.Write(std::as_bytes(std::span(message)),
                  std::as_bytes(std::span(data)));
  }

  bool Receives(const std::string& message, const std::string& data = "") {
    for (;;) {
      const bool flushed = writer_.Flush();
      if (reader_.Read(record_) == Result::kRecord) {
        return record_.message == message && record_.data == data;
      }
      if (!flushed) return false;
    }
  }

  const std::unique_ptr<Ring> ring_ = std::make_unique<Ring>();
  RingWriter writer_{*ring_};
  RingReader reader_{*ring_};
  Record record_;
};

TEST_F(RingTest, RecordsArriveInOrderOnceFlushed) {
  Write("one", "data");
  Write("");
  Write("", "three");
  EXPECT_FALSE(reader_.CanRead());
  EXPECT_EQ(reader_.Read(record_), Result::kEmpty);
  EXPECT_TRUE(writer_.CanFlush());
  EXPECT_TRUE(writer_.Flush());
  EXPECT_FALSE(writer_.CanFlush());
  EXPECT_TRUE(reader_.CanRead());
  EXPECT_TRUE(Receives("one", "data"));
  EXPECT_TRUE(Receives(""));
  EXPECT_TRUE(Receives("", "three"));
  EXPECT_EQ(reader_.Read(record_), Result::kEmpty);
}

TEST_F(RingTest, TheLayoutIsTwoSizesAMessageAndItsData) {
  Write("abc", "de");
  writer_.Flush();
  EXPECT_EQ(ring_->written, 13);
  EXPECT_EQ(std::memcmp(ring_->bytes.data(), "\3\0\0\0\2\0\0\0abcde", 13), 0);
}

TEST_F(RingTest, TheEndMayFallAnywhereInARecord) {
  constexpr size_t kSizesBytes = 8;
  for (size_t before_end = 0; before_end <= kSizesBytes + 8; ++before_end) {
    const std::string filler = Pattern(
        2 * kRingBytes - ring_->written % kRingBytes - kSizesBytes - before_end,
        before_end);
    Write(filler);
    Write("head", "tail");
    EXPECT_TRUE(Receives(filler)) << before_end;
    EXPECT_TRUE(Receives("head", "tail")) << before_end;
  }
}

TEST_F(RingTest, WhatDoesNotFitWaitsItsTurnWithTheWriterMarkedBlocked) {
  const std::string data = Pattern(3 * kRingBytes, 1);
  Write("long", data);
  EXPECT_TRUE(writer_.Flush());
  EXPECT_FALSE(writer_.CanFlush());
  EXPECT_EQ(reader_.Read(record_), Result::kEmpty);
  EXPECT_TRUE(reader_.writer_blocked());
  EXPECT_TRUE(writer_.CanFlush());
  Write("next");  // There is room, but not for it to jump the queue.
  EXPECT_TRUE(Receives("long", data));
  EXPECT_TRUE(Receives("next"));
  EXPECT_EQ(writer_.backlog(), 0);
  EXPECT_FALSE(reader_.writer_blocked());
}

TEST_F(RingTest, AWriterThatClaimsTooMuchCorruptsItForGood) {
  ring_->written = kRingBytes + 1;
  EXPECT_EQ(reader_.Read(record_), Result::kCorrupt);
  Write("sound");
  writer_.Flush();
  EXPECT_EQ(reader_.Read(record_), Result::kCorrupt);
}

TEST_F(RingTest, AWriterThatStepsBackCorruptsIt) {
  Write("one");
  ASSERT_TRUE(Receives("one"));
  --ring_->written;
  EXPECT_EQ(reader_.Read(record_), Result::kCorrupt);
}

TEST_F(RingTest, EitherSizeIsHeldToTheLimit) {
  for (const size_t part : {0, 1}) {
    for (const size_t excess : {0, 1}) {
      std::array<uint32_t, 2> sizes = {};
      sizes[part] = kMaxRecordPartBytes + excess;
      std::memcpy(ring_->bytes.data(), sizes.data(), sizeof(sizes));
      ring_->written = sizeof(sizes);
      EXPECT_EQ(RingReader(*ring_).Read(record_),
                excess == 0 ? Result::kEmpty : Result::kCorrupt);
    }
  }
}

TEST_F(RingTest, AReaderThatClaimsTooMuchGetsNothing) {
  ring_->read = 1;
  Write("one");
  EXPECT_FALSE(writer_.Flush());
  EXPECT_EQ(ring_->written, 0);
}

}  // namespace
}  // namespace muster::proto
