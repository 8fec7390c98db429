#include "tests/sim/families.h"

#include <algorithm>
#include <utility>

#include "tests/sim/simulation.h"

namespace muster::sim {

Scenario Small(uint64_t seed) {
  return RandomScenario(seed, 1 + static_cast<int>(seed % 6));
}

Fault RandomFault(const Scenario& scenario, int64_t at_message,
                  Random& random) {
  const auto kind = static_cast<Fault::Kind>(random.Below(Fault::kKinds));
  const auto length = static_cast<Fault::Length>(random.Below(Fault::kLengths));
  return MakeFault(scenario, kind, length, at_message, random);
}

Scenario WithFaults(Scenario scenario, int count) {
  Random random(~scenario.seed);
  for (int64_t after = 0; count > 0; --count) {
    const int64_t messages = Simulate(scenario).messages;
    after += 1 + random.Below(std::max<int64_t>(messages - after, 1));
    scenario.faults.push_back(RandomFault(scenario, after, random));
  }
  return scenario;
}

Scenario WithOneFault(uint64_t seed) { return WithFaults(Small(seed), 1); }

Scenario WithDelegates(uint64_t seed) {
  Scenario scenario = Small(seed);
  scenario.delegates = true;
  scenario.subgroups = seed % 5 == 0;
  return WithFaults(scenario, static_cast<int>(seed / 6 % 3));
}

Scenario Fragile(Scenario scenario) {
  using Kind = Fault::Kind;
  scenario.fragile = true;
  scenario.min_size = 0;
  scenario.stagger = absl::ZeroDuration();
  scenario.pause = std::min(scenario.pause, absl::Milliseconds(1));
  Random random(~scenario.seed);
  const Kind kind =
      random.Pick({Kind::kCrashReplica, Kind::kCrashReplica,
                   Kind::kCrashReplica, Kind::kFreezeReplica, Kind::kAbort,
                   Kind::kCrashDaemon, Kind::kStopDaemon, Kind::kFreezeDaemon});
  const int64_t at_message = 1 + random.Below(Simulate(scenario).messages);
  Fault fault =
      MakeFault(scenario, kind, Fault::Length::kEndless, at_message, random);
  fault.orderly = kind == Kind::kCrashReplica && random.OneIn(3);
  scenario.faults = {fault};
  return scenario;
}

Scenario Ring(uint64_t seed) {
  Scenario scenario = RandomScenario(seed, 2 + static_cast<int>(seed % 4));
  scenario.rings = true;
  scenario.steps = 6;
  return Fragile(scenario);
}

Scenario Overlapping(uint64_t seed) {
  Scenario scenario = RandomScenario(seed, 2 + static_cast<int>(seed % 4));
  scenario.subgroups = true;
  scenario.rings = seed / 4 % 2 == 0;
  return Fragile(scenario);
}

}  // namespace muster::sim
