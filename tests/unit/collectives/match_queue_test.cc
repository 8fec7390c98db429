// Which Send meets which Recv.

#include "collectives/group/match_queue.h"

#include <gtest/gtest.h>

#include <deque>
#include <memory>

namespace muster::collectives {
namespace {

class MatchQueueTest : public testing::Test {
 protected:
  static constexpr int64_t kNone = -1;

  // The Recv that it meets, or null.
  Call* Send(int64_t id, int from, int to, int64_t tag = 0) {
    SendRequest request = {
        id, from,
        std::make_shared<Descriptor>(Descriptor{
            .collective = Collective::kSend, .root = to, .tag = tag}),
        Bytes::Adopt(std::string(1000, 'x'))};
    return queue_.AddSend(request);
  }

  // The id of the Send that it meets, or kNone.
  int64_t Recv(int to, int from, int64_t tag = 0) {
    Call& call = recvs_.emplace_back();
    call.partner = from;
    call.table.resize(to + 1);
    call.table[to] = std::make_shared<Descriptor>(
        Descriptor{.collective = Collective::kRecv, .root = from, .tag = tag});
    return queue_.AddRecv(to, call).value_or(SendRequest{kNone}).id;
  }

  MatchQueue queue_;
  std::deque<Call> recvs_;
};

TEST_F(MatchQueueTest, WhicheverComesFirstWaitsAndTheOldestIsMatched) {
  EXPECT_EQ(Send(1, 1, 0), nullptr);
  EXPECT_EQ(Send(2, 1, 0), nullptr);
  EXPECT_EQ(Recv(0, 1), 1);
  EXPECT_EQ(Recv(0, 1), 2);
  EXPECT_EQ(Recv(0, 1), kNone);
  EXPECT_EQ(Recv(0, 1), kNone);
  EXPECT_EQ(Send(3, 1, 0), &recvs_[2]);
  EXPECT_EQ(Send(4, 1, 0), &recvs_[3]);
}

TEST_F(MatchQueueTest, TagsSendersAndReceiversDoNotMix) {
  Send(1, 1, 0, /*tag=*/7);
  Send(2, 2, 0);
  Send(3, 1, 3);
  EXPECT_EQ(Recv(0, 1), kNone);
  EXPECT_EQ(Recv(3, 1), 3);
  EXPECT_EQ(Recv(0, 2), 2);
  EXPECT_EQ(Recv(0, 1, /*tag=*/7), 1);
}

TEST_F(MatchQueueTest, ARecvFromAnyRankTakesItsTurnAmongTheOthers) {
  Send(1, 2, 0);
  Send(2, 1, 0);
  EXPECT_EQ(Recv(0, kAll), 1);
  EXPECT_EQ(Recv(0, kAll), 2);
  Recv(0, 2);
  Recv(0, kAll);
  Recv(0, 1);
  EXPECT_EQ(Send(3, 1, 0), &recvs_[3]);
  EXPECT_EQ(Send(4, 1, 0), &recvs_[4]);
  EXPECT_EQ(Send(5, 2, 0), &recvs_[2]);
}

TEST_F(MatchQueueTest, ARecvThatWasRemovedMeetsNothing) {
  Recv(0, 1);
  Recv(0, 1);
  queue_.RemoveRecv(0, recvs_[0]);
  EXPECT_EQ(Send(1, 1, 0), &recvs_[1]);
  EXPECT_EQ(Send(2, 1, 0), nullptr);
}

TEST_F(MatchQueueTest, OnlyUnmatchedSendsCountTowardsTheirSendersMemory) {
  Send(1, 1, 0);
  const int64_t one = queue_.BytesFrom(1);
  EXPECT_GE(one, 1000);
  Send(2, 1, 3);
  EXPECT_EQ(queue_.BytesFrom(1), 2 * one);
  EXPECT_EQ(queue_.BytesFrom(2), 0);
  Recv(0, 1);
  Recv(0, 1);
  Send(3, 1, 0);
  EXPECT_EQ(queue_.BytesFrom(1), one);
}

TEST_F(MatchQueueTest, AnAckFindsItsSendOnce) {
  Call send{.serial = 5};
  queue_.AwaitAck(send);
  EXPECT_EQ(queue_.TakeSend(4), nullptr);
  EXPECT_EQ(queue_.TakeSend(5), &send);
  EXPECT_EQ(queue_.TakeSend(5), nullptr);
}

}  // namespace
}  // namespace muster::collectives
