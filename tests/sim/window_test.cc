// How much a pipeline has in flight when its peer does not answer.

#include <gtest/gtest.h>

#include <memory>
#include <variant>

#include "collectives/group_state.h"
#include "tests/sim/memory_buffers.h"

namespace muster::sim {
namespace {

// The first of two workers in a long sum. Each stripe sends one segment.
class UnansweredSum final : private collectives::Outbox {
 public:
  UnansweredSum() {
    const Operation sum = {.collective = collectives::Collective::kAllReduce,
                           .lengths = {10'000, 10'000}};
    epoch_.Submit(0, MemoryBuffers::Submit(sum, 0, [](const auto&) {}), now_);
    epoch_.Receive(
        collectives::WorkerId{1},
        collectives::Row{
            .instance = {.number = 1},
            .descriptors = {std::make_shared<collectives::Descriptor>(
                sum.DescriptorOf(1))},
            .credit = 1000},
        now_);
  }

  int SegmentsAfter(absl::Duration lull) {
    now_ += lull;
    while (epoch_.Advance(now_)) {
    }
    return segments_;
  }

 private:
  static collectives::GroupView TwoWorkers() {
    collectives::GroupView view{.segment_bytes = 64};
    view.Add(collectives::WorkerId{0}, "worker:0", {});
    view.Add(collectives::WorkerId{1}, "worker:1", {});
    return view;
  }

  void Send(collectives::WorkerId /*worker*/,
            collectives::Frame frame) override {
    if (std::holds_alternative<collectives::Segment>(frame.body)) ++segments_;
  }
  void Log(absl::string_view message) override { ADD_FAILURE() << message; }

  absl::Time now_ = absl::UnixEpoch() + absl::Hours(1);
  int segments_ = 0;
  collectives::FlightRecorder recorder_;
  collectives::ThreadPool pool_;
  collectives::LastErrors last_errors_;
  const collectives::GroupContext context_{*this, recorder_, pool_};
  collectives::GroupState epoch_{TwoWorkers(), context_, last_errors_, nullptr};
};

TEST(Window, ItWidensWithEachLullUpToABound) {
  UnansweredSum sum;
  EXPECT_EQ(sum.SegmentsAfter(absl::ZeroDuration()), 2);
  EXPECT_EQ(sum.SegmentsAfter(absl::Microseconds(900)), 2);
  EXPECT_EQ(sum.SegmentsAfter(absl::Microseconds(200)), 3);
  EXPECT_EQ(sum.SegmentsAfter(absl::Milliseconds(2)), 5);
  EXPECT_EQ(sum.SegmentsAfter(absl::Seconds(1)), 8);
  EXPECT_EQ(sum.SegmentsAfter(absl::Seconds(1)), 8);
}

}  // namespace
}  // namespace muster::sim
