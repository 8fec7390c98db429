#include "collectives/plan/schedule.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "tests/unit/collectives/schedule_checker.h"

namespace muster::collectives {
namespace {

using ::testing::HasSubstr;

constexpr int kMostCheckedWorkers = 33;
constexpr auto kCopy = Transfer::Kind::kCopy;
constexpr auto kCombine = Transfer::Kind::kCombine;

// A block for each worker, as an all-reduce has them.
std::vector<Route> ReduceRoutes(int workers) {
  std::vector<Route> routes(workers);
  for (int home = 0; home < workers; ++home) routes[home].home = home;
  return routes;
}

std::vector<Route> GatherRoutes(int workers) {
  std::vector<Route> routes = ReduceRoutes(workers);
  for (Route& route : routes) route.origin = route.home;
  return routes;
}

// Blocks do not meet, so this covers any list of routes.
TEST(ScheduleTest, EveryRouteIsProvedForUpTo33Workers) {
  for (int workers = 1; workers <= kMostCheckedWorkers; ++workers) {
    for (int origin = kAll; origin < workers; ++origin) {
      for (int destination = kAll; destination < workers; ++destination) {
        std::vector<Route> routes(workers);
        for (int home = 0; home < workers; ++home) {
          routes[home] = {origin, home, destination};
        }
        for (const auto make : {DirectSchedule, RingSchedule}) {
          const Schedule schedule = make(workers, routes);
          ASSERT_EQ(CheckSchedule(workers, routes, schedule) +
                        CheckRoles(workers, workers, schedule),
                    "")
              << (make == RingSchedule ? "ring" : "direct") << " of " << workers
              << ", from " << origin << " to " << destination;
        }
      }
    }
  }
}

// Bits depend on the order of folding, which is worker order within a round.
TEST(ScheduleTest, DirectFoldsEachBlockInOnePlaceAndTakesTwoHops) {
  for (int workers = 2; workers <= kMostCheckedWorkers; ++workers) {
    const Schedule schedule = DirectSchedule(workers, ReduceRoutes(workers));
    ASSERT_EQ(schedule.size(), 2);
    for (const Transfer& transfer : schedule[0]) {
      ASSERT_TRUE(transfer.kind == kCombine && transfer.to == transfer.block);
    }
    for (const Transfer& transfer : schedule[1]) {
      ASSERT_TRUE(transfer.kind == kCopy && transfer.from == transfer.block);
    }
  }
}

TEST(ScheduleTest, RingHasEachWorkerSendOneBlockARoundToItsNeighbour) {
  for (int workers = 2; workers <= kMostCheckedWorkers; ++workers) {
    for (const int laps : {1, 2}) {
      const Schedule schedule = RingSchedule(
          workers, laps == 1 ? GatherRoutes(workers) : ReduceRoutes(workers));
      ASSERT_EQ(schedule.size(), laps * (workers - 1));
      for (const Round& round : schedule) {
        std::vector<int> sent(workers);
        for (const Transfer& transfer : round) {
          ASSERT_EQ(transfer.to, (transfer.from + 1) % workers);
          ++sent[transfer.from];
        }
        ASSERT_EQ(sent, std::vector<int>(workers, 1));
      }
    }
  }
}

TEST(ScheduleCheckerTest, NamesEachKindOfFlaw) {
  const struct {
    Schedule schedule;
    const char* flaw;
  } cases[] = {
      {{{{1, 0, 0, kCombine}}}, "worker 0 without the part of worker 2"},
      {{{{1, 0, 0, kCombine}}, {{0, 1, 0, kCopy}}}, "not whole"},
      {{{{1, 0, 0, kCombine}}, {{1, 2, 0, kCombine}}}, "operand is missing"},
      {{{{2, 1, 0, kCombine}, {1, 0, 0, kCombine}}}, "both read and written"},
      {{{{1, 0, 0, kCombine}, {2, 1, 0, kCombine}}}, "both read and written"},
      {{{{1, 0, 0, kCombine}, {2, 0, 0, kCombine}},
        {{0, 1, 0, kCopy}},
        {{1, 0, 0, kCombine}}},
       "counted twice"},
      {{{{1, 0, 0, kCombine}, {2, 0, 0, kCombine}},
        {{0, 1, 0, kCopy}},
        {{0, 2, 0, kCopy}, {1, 2, 0, kCopy}}},
       "written twice"},
      {{{{1, 0, 0, kCombine}, {2, 0, 0, kCombine}},
        {{0, 1, 0, kCopy}},
        {{1, 0, 0, kCopy}}},
       "has it already"},
      {{{{3, 0, 0, kCombine}}}, "no such link"},
  };
  for (const auto& [schedule, flaw] : cases) {
    EXPECT_THAT(CheckSchedule(3, {Route()}, schedule), HasSubstr(flaw));
  }
  // A role has room for one worker to combine to.
  EXPECT_THAT(CheckRoles(3, 1, {{{1, 0, 0, kCombine}}, {{1, 2, 0, kCombine}}}),
              HasSubstr("do not send"));
}

TEST(ScheduleCheckerTest, RejectsASoundScheduleWithAnyOneTransferSpoiled) {
  constexpr int kWorkers = 5;
  const struct {
    const char* name;
    void (*spoil)(Round& round, size_t at);
  } mistakes[] = {
      {"dropped",
       [](Round& round, size_t at) { round.erase(round.begin() + at); }},
      {"repeated", [](Round& round, size_t at) { round.push_back(round[at]); }},
      {"of the other kind",
       [](Round& round, size_t at) {
         round[at].kind = round[at].kind == kCopy ? kCombine : kCopy;
       }},
      {"of the next block",
       [](Round& round, size_t at) { ++round[at].block %= kWorkers; }},
      {"reversed", [](Round& round,
                      size_t at) { std::swap(round[at].from, round[at].to); }},
  };
  for (const auto& routes : {ReduceRoutes(kWorkers), GatherRoutes(kWorkers)}) {
    for (const auto make : {DirectSchedule, RingSchedule}) {
      const Schedule sound = make(kWorkers, routes);
      ASSERT_EQ(CheckSchedule(kWorkers, routes, sound), "");
      for (size_t round = 0; round < sound.size(); ++round) {
        for (size_t at = 0; at < sound[round].size(); ++at) {
          for (const auto& [name, spoil] : mistakes) {
            Schedule spoiled = sound;
            spoil(spoiled[round], at);
            EXPECT_NE(CheckSchedule(kWorkers, routes, spoiled), "")
                << "transfer " << at << " of round " << round << " " << name;
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace muster::collectives
