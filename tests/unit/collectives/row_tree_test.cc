// Trees of relays, wired to each other by hand. tests/sim has them under
// faults.

#include "collectives/group/row_tree.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace muster::collectives {
namespace {

// Workers of one replica each.
class Forest {
 public:
  explicit Forest(int workers) {
    GroupView view;
    for (int worker = 0; worker < workers; ++worker)
      view.Add(WorkerId{worker}, "", {.world_rank = WorldRank{worker}});
    for (; view.self < workers; ++view.self) nodes_.emplace_back(*this, view);
  }

  RowTree& at(int worker) { return nodes_[worker].tree; }

  void Add(int worker, Instance instance, const Descriptor& descriptor) {
    at(worker).Add(
        {.instance = instance,
         .descriptors = {std::make_shared<const Descriptor>(descriptor)}});
  }

  // Until no worker has anything left to send.
  void Settle() {
    for (bool has_sent = true; std::exchange(has_sent, false);) {
      for (Node& node : nodes_) has_sent |= node.tree.Flush();
    }
  }

  int most_frames() const {
    return std::ranges::max_element(nodes_, {}, &Node::frames)->frames;
  }
  int64_t largest_frame() const { return largest_frame_; }

 private:
  struct Node : Outbox {
    Node(Forest& all, GroupView own)
        : forest(all), view(std::move(own)), tree(view, *this) {}

    void Send(WorkerId worker, Frame frame) override {
      ++frames;
      auto& relay = std::get<Relay>(frame.body);
      int64_t bytes = 0;
      for (const JoinedRows& rows : relay.calls) bytes += rows.footprint();
      forest.largest_frame_ = std::max(forest.largest_frame_, bytes);
      EXPECT_EQ(forest.at(ToInt(worker)).Receive(view.self, std::move(relay)),
                absl::OkStatus());
    }
    void Log(absl::string_view /*message*/) override {}

    Forest& forest;
    GroupView view;
    RowTree tree;
    int frames = 0;
  };

  std::deque<Node> nodes_;
  int64_t largest_frame_ = 0;
};

TEST(RowTree, EqualRowsOfAThousandWorkersCostWhatThoseOfTenDo) {
  std::vector<int64_t> bytes;
  for (const int workers : {10, 1024}) {
    Forest forest(workers);
    // Calls that are ready together share their frames.
    for (const int64_t number : {1, 2, 3}) {
      for (int worker = 0; worker < workers; ++worker)
        forest.Add(worker, {.number = number}, {.name = "equal"});
    }
    forest.Settle();
    EXPECT_LE(forest.most_frames(), 9);
    bytes.push_back(forest.largest_frame());
    for (int worker = 0; worker < workers; ++worker) {
      for (const int64_t number : {1, 2, 3})
        ASSERT_EQ(forest.at(worker).TakeTable().value().instance.number,
                  number);
    }
  }
  EXPECT_EQ(bytes[0], bytes[1]);
}

TEST(RowTree, ATableTooLargeForAFrameArrivesWhole) {
  constexpr int kWorkers = 20;
  const auto note_of = [](int worker) {
    return std::string(1 << 20, static_cast<char>('a' + worker));
  };
  Forest forest(kWorkers);
  for (int worker = 0; worker < kWorkers; ++worker) {
    Descriptor descriptor;
    descriptor.note = note_of(worker);
    forest.Add(worker, {.key = 7}, descriptor);
  }
  forest.Settle();
  EXPECT_LT(forest.largest_frame(), 10 << 20);
  RowTree& last = forest.at(kWorkers - 1);
  int rows = 0;
  EXPECT_TRUE(last.Split(last.TakeTable().value(),
                         [&](int worker, const Row& row) {
                           rows +=
                               row.descriptors.at(0)->note == note_of(worker);
                           return absl::OkStatus();
                         })
                  .ok());
  EXPECT_EQ(rows, kWorkers - 1);
}

TEST(RowTree, RefusesRowsThatNoSoundPeerWouldSend) {
  Forest forest(30);
  const auto relay_of = [](int replicas) {
    return Relay{{{.kinds = {std::make_shared<const Descriptor>()},
                   .runs = {{0, replicas}}}}};
  };
  EXPECT_FALSE(forest.at(0).Receive(2, relay_of(1)).ok());  // A grandchild.
  EXPECT_FALSE(forest.at(0).Receive(1, relay_of(30)).ok());
  EXPECT_FALSE(forest.at(1).Receive(0, relay_of(31)).ok());
}

}  // namespace
}  // namespace muster::collectives
