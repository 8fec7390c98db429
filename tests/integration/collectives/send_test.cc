// Send and Recv.

#include <deque>
#include <map>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "collectives/base/limits.h"
#include "tests/support/canvas.h"
#include "tests/support/reference.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

// Differs for each pair and number. Every third is too large to go inline in a
// frame.
Array Letter(int from, int to, int number) {
  std::mt19937_64 random(from * 10'000 + to * 100 + number);
  const auto dtype = static_cast<DType>(1 + Below(kDTypes, random));
  return RandomArray(dtype, {number % 3 == 1 ? 20'001 : number % 4, 3}, false,
                     random);
}

TEST(Pairs, AllSendToAllAtOnceAndNeedNoPreallocation) {
  constexpr int kLetters = 6;
  for (const cluster::Tuning& tuning :
       {cluster::Tuning(), {.segment_bytes = 4096, .inline_bytes = 0}}) {
    const Testbed testbed({.devices = {2, 1, 1}, .tuning = tuning});
    Groups groups = testbed.Connect();
    OnEach(groups, [&](Group& group) {
      const int rank = group.rank();
      std::deque<Array> letters;
      std::vector<AnyFuture> sends;
      for (int i = 0; i < kLetters * group.size(); ++i) {
        const int to = i % group.size();
        if (to == rank) continue;
        letters.push_back(Letter(rank, to, i / group.size()));
        sends.push_back(group.SendAsync(ViewOf(letters.back()), to));
      }
      // They take no turn among the collectives.
      EXPECT_OK(Sum(group, kMedium).Wait());
      for (int from = group.size() - 1; from >= 0; --from) {
        for (int number = 0; from != rank && number < kLetters; ++number) {
          EXPECT_TRUE(
              Equals(group.Recv(from).value(), Letter(from, rank, number)));
        }
      }
      for (const AnyFuture& send : sends) EXPECT_OK(send.Wait());
    });
  }
}

TEST(Pairs, TagsMatchInAnyOrder) {
  const Testbed testbed({.devices = {2, 1}});
  Groups groups = testbed.Connect();
  for (const int to : {1, 2}) {
    std::deque<Array> letters;
    std::vector<AnyFuture> sends;
    for (int tag = 0; tag < 6; ++tag) {
      letters.push_back(Letter(0, to, tag));
      sends.push_back(
          groups[0].SendAsync(ViewOf(letters.back()), to, {.tag = -tag}));
    }
    std::mt19937_64 random(to);
    for (int tag = 5; tag >= 0; --tag) {
      EXPECT_FALSE(sends[tag].done());
      const Canvas canvas(groups[to], letters[tag], random);
      EXPECT_OK(
          groups[to].Recv(0, {.tag = -tag, .out = canvas.tensor()}).status());
      EXPECT_TRUE(canvas.Holds(letters[tag]));
    }
    for (const AnyFuture& send : sends) EXPECT_OK(send.Wait());
  }
}

TEST(Pairs, AReceiverTakesFromAnyRankEvenAsSendersLeave) {
  const Testbed testbed({.devices = {2, 1, 1}});
  Groups groups = testbed.Connect();
  OnEach(groups, [&](Group& group) {
    if (group.rank() > 0) {
      EXPECT_OK(group.Send(ViewOf(Letter(group.rank(), 0, group.rank())), 0));
      return group.Close();
    }
    std::set<int> sources;
    for (int i = 1; i < group.size(); ++i) {
      int source = -1;
      const Tensor letter = group.Recv(kAnyRank, {.source = &source}).value();
      EXPECT_TRUE(Equals(letter, Letter(source, 0, source)));
      sources.insert(source);
    }
    EXPECT_EQ(sources, (std::set{1, 2, 3}));
    EXPECT_EQ(group.Recv(kAnyRank).status().code(), Code::kUnavailable);
  });
}

TEST(Pairs, ANestGoesAsOne) {
  const Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  using Map = std::map<std::string, TensorView>;
  const Array small = Letter(0, 1, 2);
  const Array large = Letter(0, 1, 1);
  const AnyFuture send =
      groups[0].SendAsync(Map{{"a", ViewOf(small)}, {"b", ViewOf(large)}}, 1);
  const auto received =
      groups[1].RecvLike(Map{{"a", {}}, {"b", {}}}, 0).value();
  EXPECT_TRUE(Equals(received.at("a"), small));
  EXPECT_TRUE(Equals(received.at("b"), large));
  EXPECT_OK(send.Wait());
}

TEST(Pairs, BothHearOfAMismatchAndNobodyElseDoes) {
  const Testbed testbed({.devices = {2, 1}});
  Groups groups = testbed.Connect();
  for (const int to : {1, 2}) {
    for (const int64_t count : {kSmall, kMedium}) {
      const std::vector<float> input(count, 1);
      std::vector<float> output(count + 1, 2);
      const auto expect = [&](const TensorView& sent,
                              const RecvOptions& options, int at_fault,
                              const std::string& text) {
        const AnyFuture send = groups[0].SendAsync(sent, to);
        const absl::Status error = groups[to].Recv(0, options).status();
        EXPECT_TRUE(Failed(error, Code::kInvalidArgument, {at_fault}, {text}));
        EXPECT_EQ(send.Wait(), error);
      };
      expect(input, {.out = Tensor(output)}, to, "Output mismatch");
      expect(input, {.name = "loss"}, to, "Name mismatch");
      expect(TensorView(input).Slice(0, 3, 2), {}, 0, "Bad argument");
      EXPECT_EQ(output, std::vector<float>(count + 1, 2));
    }
  }
  EXPECT_TRUE(Failed(groups[0].Send(TensorView(), 0), Code::kInvalidArgument,
                     {0}, {"cannot send to itself"}));
  EXPECT_TRUE(Failed(groups[0].Recv(3).status(), Code::kInvalidArgument, {0},
                     {"no rank 3"}));
  ExpectWorking(groups);
}

TEST(Pairs, ATimeoutNamesThePartnerAlone) {
  const Testbed testbed({.devices = {1, 2}});
  Groups groups = testbed.Connect();
  const absl::Duration timeout = absl::Milliseconds(100);
  EXPECT_TRUE(Failed(groups[0].Recv(2, {.tag = 7, .timeout = timeout}).status(),
                     Code::kDeadlineExceeded, {2},
                     {"recv from rank 2 (tag 7)"}));
  OnEach(groups, [](Group& group) { EXPECT_OK(group.Reform().status()); });
  EXPECT_TRUE(Failed(groups[2].Send(TensorView(), 1, {.timeout = timeout}),
                     Code::kDeadlineExceeded, {1}, {"send to rank 1"}));
}

TEST(Pairs, OneWhoWaitsForTheAbsentIsNotAtFault) {
  const Testbed testbed({.devices = {1, 2}});
  Groups groups = testbed.Connect();
  const Future<Tensor> letter = groups[1].RecvAsync(2);
  testbed.AwaitCall(1);
  EXPECT_TRUE(Failed(groups[0].Barrier({.timeout = absl::Milliseconds(100)}),
                     Code::kDeadlineExceeded, {2},
                     {"rank 1: has not made the call; it waits in recv"}));
}

TEST(Pairs, APartnersDeathEndsTheWait) {
  Job job({.devices = {2, 1}}, 1);
  const std::vector<float> large(kMedium);
  const AnyFuture send = job.groups[0].SendAsync(large, 1);
  const Future<Tensor> recv = job.groups[1].RecvAsync(1);
  const Future<Tensor> any = job.groups[1].RecvAsync(kAnyRank, {.tag = 1});
  job.replica->Kill();
  for (const AnyFuture* call : {&send, static_cast<const AnyFuture*>(&recv),
                                static_cast<const AnyFuture*>(&any)}) {
    EXPECT_TRUE(call->WaitFor(kNotice));
    EXPECT_TRUE(Failed(call->Wait(), Code::kUnavailable, {1}, {"died"}));
  }
}

TEST(Pairs, ASendPastTheLimitIsNotSilentlySkipped) {
  const Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  std::vector<AnyFuture> sends;
  while (sends.size() <= collectives::kMaxCallsInFlight) {
    sends.push_back(groups[0].SendAsync(TensorView(), 1));
  }
  EXPECT_TRUE(Failed(sends.back().Wait(), Code::kResourceExhausted, {0}));
  EXPECT_TRUE(Failed(groups[1].Recv(0, {.tag = 1}).status(),
                     Code::kResourceExhausted, {0}, {"16384"}));
}

TEST(Pairs, TwoGoOnAfterAThirdHasLeft) {
  const Testbed testbed({.devices = {1, 2}});
  Groups groups = testbed.Connect();
  groups[1].Close();
  EXPECT_TRUE(Failed(groups[0].Recv(1).status(), Code::kUnavailable, {1}));
  for (int number = 0; number < 3; ++number) {
    const Array letter = Letter(2, 0, number);
    const AnyFuture send = groups[2].SendAsync(ViewOf(letter), 0);
    EXPECT_TRUE(Equals(groups[0].Recv(2).value(), letter));
    EXPECT_OK(send.Wait());
  }
}

}  // namespace
}  // namespace muster::test
