// Pipelines that are joined directly: their results, how much they have in
// flight, and what they make of a peer that breaks the rules.

#include "collectives/cpu/pipeline.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <list>
#include <memory>
#include <variant>
#include <vector>

#include "muster/error.h"
#include "tests/sim/memory_buffers.h"
#include "tests/sim/random.h"
#include "tests/unit/collectives/fake_group.h"

namespace muster::collectives {
namespace {

// One worker's pipeline, with the calls of its replicas.
struct PipelineEnd {
  PipelineEnd(const std::vector<int>& replicas, int self)
      : view(WorldOf(replicas, self)) {}

  void Add(const sim::Operation& operation) {
    Call& call = calls.emplace_back();
    for (int rank = 0; rank < view.size(); ++rank)
      call.table.push_back(
          std::make_shared<Descriptor>(operation.DescriptorOf(rank)));
    const Agreement agreement =
        Agree(view, {}, call.table, /*is_inline=*/false).value();
    for (const int rank : view.RanksOn(view.self)) {
      const auto check = [expected = operation.ResultOf(rank)](
                             const absl::StatusOr<Bytes>& output) {
        EXPECT_EQ(sim::ToValues(output.value()), expected);
      };
      call.participants.push_back(
          {sim::MemoryBuffers::Submit(operation, rank, check).buffers});
      call.participants.back().buffers->Begin(agreement.For(rank));
    }
    pipeline.Add(call, MakePlan(view, call.table, agreement));
  }

  void RunAfter(absl::Duration lull) {
    now += lull;
    while (pipeline.Advance(now)) {
    }
    while (Call* call = pipeline.TakeFinished()) {
      ASSERT_EQ(call, &calls.front());
      for (const auto& participant : call->participants)
        participant.buffers->Finish();
      calls.pop_front();
    }
  }

  void Receive(int from, Frame::Body body) {
    if (const auto* credit = std::get_if<Credit>(&body))
      return pipeline.ReceiveCredit(from, credit->limit);
    pipeline.Receive(from, std::get<Segment>(std::move(body)));
  }

  int64_t SegmentsAfter(absl::Duration lull) {
    RunAfter(lull);
    return std::count_if(outbox.sent.begin(), outbox.sent.end(),
                         [](const auto& sent) {
                           return std::holds_alternative<Segment>(sent.second);
                         });
  }

  GroupView view;
  KeptOutbox outbox;
  ThreadPool pool;
  Pipeline pipeline{0, view, outbox, pool};
  std::list<Call> calls;
  absl::Time now = absl::UnixEpoch() + absl::Hours(1);
};

// On two workers, each of its stripes sends one segment from each.
const sim::Operation kLongSum = {.collective = Collective::kAllReduce,
                                 .lengths = {10'000, 10'000}};

TEST(PipelineTest, CallsEndInOrderWithRightResultsWhicheverWorkerIsAhead) {
  const std::vector<int> replicas = {2, 1, 1};
  for (uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    const Hint hint = seed % 2 == 0 ? Hint::kAuto : Hint::kRing;
    std::deque<PipelineEnd> ends;
    for (int self = 0; self < 3; ++self) {
      PipelineEnd& end = ends.emplace_back(replicas, self);
      end.Add({.collective = Collective::kAllReduce,
               .hint = hint,
               .lengths = {701, 701, 701, 701},
               .salt = seed});
      end.Add({.collective = Collective::kAllGather,
               .hint = hint,
               .lengths = {300, 0, 1, 517},
               .salt = seed + 1});
      end.Add({.collective = Collective::kBroadcast,
               .root = 2,
               .lengths = {333, 333, 333, 333},
               .salt = seed + 2});
    }
    sim::Random random(seed);
    const auto is_busy = [](const PipelineEnd& end) {
      return !end.calls.empty();
    };
    for (int turn = 0; std::any_of(ends.begin(), ends.end(), is_busy); ++turn) {
      ASSERT_LT(turn, 100'000) << "They wait for each other.";
      const int self = random.Below(3);
      ends[self].RunAfter(random.UpTo(absl::Milliseconds(2)));
      auto& sent = ends[self].outbox.sent;
      for (int count = random.Below(6); count > 0 && !sent.empty();
           --count, sent.pop_front())
        ends[sent.front().first].Receive(self, std::move(sent.front().second));
      ASSERT_EQ(ends[self].pipeline.error(), absl::OkStatus());
    }
  }
}

TEST(PipelineTest, ItsWindowWidensWithEachLullUpToABound) {
  PipelineEnd end({1, 1}, 0);
  end.pipeline.ReceiveCredit(1, 1000);
  end.Add(kLongSum);
  EXPECT_EQ(end.SegmentsAfter(absl::ZeroDuration()), 2);
  EXPECT_EQ(end.SegmentsAfter(absl::Microseconds(900)), 2);
  EXPECT_EQ(end.SegmentsAfter(absl::Microseconds(200)), 3);
  EXPECT_EQ(end.SegmentsAfter(absl::Milliseconds(2)), 5);
  EXPECT_EQ(end.SegmentsAfter(absl::Seconds(1)), 8);
  EXPECT_EQ(end.SegmentsAfter(absl::Seconds(1)), 8);
}

TEST(PipelineTest, WithADaemonOnEveryCoreOnlyALongLullWidensIt) {
  PipelineEnd end({1, 1}, 0);
  end.view.shared_cores = 2;
  end.pipeline.ReceiveCredit(1, 1000);
  end.Add(kLongSum);
  EXPECT_EQ(end.SegmentsAfter(absl::ZeroDuration()), 1);
  EXPECT_EQ(end.SegmentsAfter(absl::Milliseconds(5)), 1);
  EXPECT_EQ(end.SegmentsAfter(absl::Milliseconds(5)), 2);
  EXPECT_EQ(end.SegmentsAfter(absl::Seconds(1)), 8);
}

TEST(PipelineTest, ARootSendsNoFurtherThanItHasCredit) {
  PipelineEnd root({1, 1}, 0);
  root.Add({.collective = Collective::kBroadcast, .lengths = {10'000, 10'000}});
  const int64_t at_first = root.SegmentsAfter(absl::Seconds(1));
  EXPECT_GT(at_first, 0);
  EXPECT_EQ(root.SegmentsAfter(absl::Seconds(1)), at_first);
  root.pipeline.ReceiveCredit(1, 16);
  EXPECT_EQ(root.SegmentsAfter(absl::Seconds(1)), 2 * at_first);
}

TEST(PipelineTest, ASegmentThatNoSoundPeerSendsIsBlamedOnItsSender) {
  PipelineEnd peer({1, 1}, 1);
  peer.Add(kLongSum);
  peer.RunAfter(absl::ZeroDuration());
  const Segment sound = std::get<Segment>(peer.outbox.sent.front().second);
  const auto error_after = [](const std::vector<Segment>& segments) {
    PipelineEnd end({1, 1}, 0);
    end.Add(kLongSum);
    end.RunAfter(absl::ZeroDuration());
    for (const Segment& segment : segments) end.Receive(1, segment);
    return end.pipeline.error();
  };
  ASSERT_EQ(error_after({sound}), absl::OkStatus());

  std::vector<std::vector<Segment>> faults(5, {sound});
  faults[0].push_back(sound);
  faults[1][0].stripe = 1000;
  faults[2][0].block = 7;
  faults[3][0].bytes = sound.bytes.Slice(0, 4);
  faults[4][0].form = Segment::Form::kFinal;
  for (const std::vector<Segment>& segments : faults) {
    const absl::Status error = error_after(segments);
    EXPECT_THAT(error.message(), testing::HasSubstr("cannot be trusted"));
    EXPECT_THAT(RanksAtFault(error), testing::ElementsAre(1));
  }
}

}  // namespace
}  // namespace muster::collectives
