// The resolver's decisions, one at a time. tests/sim runs it with real workers.

#include "cluster/resolver/resolver.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace muster::cluster {
namespace {

using ::testing::ElementsAre;

// Three workers with a device each, which report as daemons do.
class ResolverTest : public testing::Test, private Resolver::Outbox {
 protected:
  struct FakeWorker {
    bool connected = false;
    std::optional<Report::Replica> replica;
    std::shared_ptr<const View> view;
  };

  ResolverTest() {
    for (int worker = 0; worker < 3; ++worker) {
      spec_.workers.push_back({{"worker", worker}, {"node", 7070}});
    }
    RestartResolver();
  }

  void RestartResolver() {
    for (FakeWorker& worker : workers_) worker.connected = false;
    resolver_.emplace(spec_, ++incarnations_,
                      static_cast<Resolver::Outbox&>(*this));
  }

  void Speak(int worker) {
    FakeWorker& fake = workers_[worker];
    Report report{.devices = 1};
    if (fake.replica) report.replicas = {*fake.replica};
    if (!std::exchange(fake.connected, true) && fake.view)
      report.views = {fake.view};
    ASSERT_TRUE(Validate(report, worker, spec_).ok());
    resolver_->OnReport(worker, std::move(report), now_);
  }

  void Reform(int worker, int min_size) {
    Report::Replica& replica = *workers_[worker].replica;
    ++replica.member.ticket;
    replica.waiting = true;
    replica.min_size = min_size;
    Speak(worker);
  }

  void Attach(int worker) {
    workers_[worker].replica = {
        .member = {.worker = worker, .incarnation = ++incarnations_}};
    Reform(worker, 1);
  }

  void Begin() {
    for (const int worker : {0, 1, 2}) Attach(worker);
  }

  // Its replica lives on.
  void CutOff(int worker) {
    workers_[worker].connected = false;
    resolver_->OnDisconnect(worker, now_);
  }

  void Pass(absl::Duration time, int silent_worker = -1) {
    for (const absl::Time end = now_ + time; now_ < end;) {
      now_ += absl::Milliseconds(50);
      resolver_->Tick(now_);
      for (const int worker : {0, 1, 2}) {
        if (workers_[worker].connected && worker != silent_worker) {
          Speak(worker);
        }
      }
    }
  }

  // "2: 0 1" for epoch 2 with the replicas of workers 0 and 1.
  std::string ViewAt(int worker) const {
    const std::shared_ptr<const View>& view = workers_[worker].view;
    if (view == nullptr) return "none";
    std::string text = absl::StrCat(view->epoch, ":");
    for (const Member& member : view->members) {
      absl::StrAppend(&text, " ", member.worker);
    }
    return text;
  }

  ClusterSpec spec_;
  absl::Time now_ = absl::UnixEpoch();
  uint64_t incarnations_ = 0;
  std::vector<FakeWorker> workers_{3};
  std::optional<Resolver> resolver_;
  JoinStatus status_;  // The last that any worker was sent.

 private:
  void Announce(int worker, Announcement news) override {
    if (const auto* status = std::get_if<ClusterStatus>(&news)) {
      if (!status->jobs.empty()) status_ = status->jobs.front();
      return;
    }
    std::shared_ptr<const View> view = std::get<0>(news);
    EXPECT_TRUE(Validate(*view, spec_).ok());
    std::optional<Report::Replica>& replica = workers_[worker].replica;
    const int rank = view->RankAt(worker, 0);
    if (rank >= 0 && replica && view->members[rank] == replica->member) {
      replica = {replica->member, false, 0, view->epoch, view->committed};
    }
    workers_[worker].view = std::move(view);
  }
  void Disconnect(int worker) override { workers_[worker].connected = false; }
};

TEST_F(ResolverTest, TheFirstEpochTakesEveryReplicaAndRanksThemByWorker) {
  Attach(2);
  Attach(0);
  Pass(absl::Minutes(1));
  EXPECT_EQ(ViewAt(0), "none");
  EXPECT_EQ(status_.missing,
            "\n  worker:1 (node:7070) is not in touch with the resolver");
  Speak(1);
  Pass(absl::Milliseconds(50));
  EXPECT_EQ(status_.missing, "\n  worker:1 CPU:0 has no replica");
  EXPECT_THAT(status_.missing_ranks, ElementsAre(1));
  Attach(1);
  for (const int worker : {0, 1, 2}) EXPECT_EQ(ViewAt(worker), "1: 0 1 2");
}

TEST_F(ResolverTest, AReformWithoutMinSizeWaitsForAll) {
  Begin();
  const uint64_t first_key = workers_[0].view->group_key;
  Reform(0, 0);
  Reform(1, 0);
  Pass(absl::Minutes(1));
  EXPECT_EQ(ViewAt(0), "1: 0 1 2");
  EXPECT_EQ(status_.missing, "\n  worker:2 CPU:0 has not called reform");
  Reform(2, 0);
  EXPECT_EQ(ViewAt(0), "2: 0 1 2");
  EXPECT_NE(workers_[0].view->group_key, first_key);
}

TEST_F(ResolverTest, AReformGoesAheadOnceEveryLiveReplicaHasCalled) {
  Begin();
  CutOff(1);
  Reform(0, 1);
  EXPECT_EQ(ViewAt(0), "1: 0 1 2");
  Reform(2, 1);
  EXPECT_EQ(ViewAt(0), "2: 0 2");
}

TEST_F(ResolverTest, AStragglerIsAwaitedFromWhenEnoughHaveCalled) {
  Begin();
  Reform(0, 2);
  Pass(2 * kReformGrace);
  Reform(1, 2);
  Pass(kReformGrace - absl::Milliseconds(50));
  EXPECT_EQ(ViewAt(0), "1: 0 1 2");
  Pass(absl::Milliseconds(50));
  EXPECT_EQ(ViewAt(2), "2: 0 1");
}

TEST_F(ResolverTest, EveryMembersMinSizeMustBeMet) {
  Begin();
  CutOff(2);
  Reform(0, 1);
  Reform(1, 3);
  Pass(absl::Minutes(1));
  EXPECT_EQ(ViewAt(0), "1: 0 1 2");
}

TEST_F(ResolverTest, ARestartedReplicaWaitsForTheMembersNextReform) {
  Begin();
  Attach(1);
  Pass(absl::Minutes(1));
  EXPECT_EQ(ViewAt(1), "1: 0 1 2");
  EXPECT_TRUE(workers_[1].replica->waiting);
  EXPECT_EQ(status_.joiners, 1);
  Reform(0, 0);
  Reform(2, 0);
  EXPECT_EQ(ViewAt(1), "2: 0 1 2");
  EXPECT_EQ(status_.joiners, 0);
}

TEST_F(ResolverTest, OneLeftOutOfAnEpochCannotStartARivalOne) {
  Begin();
  CutOff(2);
  Reform(0, 1);
  Reform(1, 1);
  CutOff(0);
  CutOff(1);
  Reform(2, 1);
  Pass(absl::Minutes(1));
  EXPECT_EQ(ViewAt(2), "2: 0 1");
}

TEST_F(ResolverTest, ARequestThatCrossedItsAnswerIsNotGrantedAgain) {
  Begin();
  Report::Replica& replica = *workers_[0].replica;
  replica = {.member = replica.member, .waiting = true, .min_size = 1};
  CutOff(1);
  CutOff(2);
  Pass(absl::Minutes(1));
  EXPECT_EQ(ViewAt(0), "1: 0 1 2");
}

TEST_F(ResolverTest, TheLatestEpochsMembersDecideWhatWasCommitted) {
  Begin();
  workers_[0].replica->committed = 4;
  workers_[1].replica->committed = 5;
  workers_[2].replica->committed = 6;
  CutOff(2);
  Reform(0, 1);
  Reform(1, 1);
  EXPECT_EQ(workers_[0].view->committed, 5);
  for (const int worker : {2, 0, 1}) Reform(worker, 0);
  EXPECT_EQ(ViewAt(2), "3: 0 1 2");
  EXPECT_EQ(workers_[2].view->committed, 5);
}

TEST_F(ResolverTest, ASilentWorkerIsGivenUpAfterTheHeartbeatTimeout) {
  Begin();
  Pass(spec_.heartbeat_timeout, /*silent_worker=*/1);
  EXPECT_TRUE(resolver_->census().workers[1].connected);
  Pass(absl::Milliseconds(100), /*silent_worker=*/1);
  EXPECT_FALSE(resolver_->census().workers[1].connected);
  EXPECT_FALSE(workers_[1].connected);
  EXPECT_TRUE(resolver_->census().workers[0].connected);
}

TEST_F(ResolverTest, ItsOwnFreezeIsNoSilenceOfTheWorkers) {
  Begin();
  Pass(absl::Seconds(1));
  resolver_->Tick(now_ + absl::Hours(1));
  EXPECT_TRUE(resolver_->census().workers[0].connected);
}

TEST_F(ResolverTest, AfterARestartItWaitsForEveryWorkerOfTheNewestView) {
  Begin();
  RestartResolver();
  Reform(0, 1);
  Reform(1, 1);
  Pass(absl::Minutes(1));
  EXPECT_EQ(ViewAt(0), "1: 0 1 2");
  workers_[2] = {};
  Speak(2);
  EXPECT_EQ(ViewAt(0), "2: 0 1");
}

TEST_F(ResolverTest, AfterARestartAnOldViewGivesWayToANewerOne) {
  Begin();
  CutOff(2);
  Reform(0, 1);
  Reform(1, 1);
  RestartResolver();
  Reform(2, 1);
  Pass(absl::Minutes(1));
  EXPECT_EQ(ViewAt(2), "1: 0 1 2");
  Speak(0);
  Speak(1);
  Pass(absl::Minutes(1));
  EXPECT_EQ(ViewAt(2), "2: 0 1");
}

TEST(ResolverOfJobs, AJobPastTheLimitIsRefused) {
  struct Refusals : Resolver::Outbox {
    void Announce(int /*worker*/, Announcement news) override {
      if (const auto* rejection = std::get_if<Rejection>(&news))
        errors.push_back(rejection->error);
    }
    void Disconnect(int /*worker*/) override {}

    std::vector<absl::Status> errors;
  } refusals;
  constexpr int kWorkers = kMaxJobs / kMaxDevicesPerWorker + 1;
  ClusterSpec spec;
  spec.workers.resize(kWorkers);
  Resolver resolver(spec, 1, refusals);
  for (int worker = 0; worker < kWorkers; ++worker) {
    Report report{.devices = worker + 1 < kWorkers ? kMaxDevicesPerWorker : 1};
    for (int device = 0; device < report.devices.size(); ++device) {
      report.replicas.push_back({.member = {.worker = worker, .device = device},
                                 .waiting = true,
                                 .job = absl::StrCat(worker, " ", device),
                                 .terms = {.size = 1}});
    }
    resolver.OnReport(worker, std::move(report), absl::UnixEpoch());
  }
  EXPECT_EQ(resolver.jobs(), kMaxJobs);
  ASSERT_EQ(refusals.errors.size(), 1);
  EXPECT_TRUE(absl::IsResourceExhausted(refusals.errors[0]));
}

TEST_F(ResolverTest, AfterARestartItNeedsNoWorkerOutsideTheNewestView) {
  Begin();
  CutOff(2);
  Reform(0, 1);
  Reform(1, 1);
  RestartResolver();
  Reform(0, 1);
  Reform(1, 1);
  EXPECT_EQ(ViewAt(0), "3: 0 1");
}

}  // namespace
}  // namespace muster::cluster
