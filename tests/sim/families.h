// Families of scenarios that several tests use. A seed picks the member.

#pragma once

#include <cstdint>
#include <functional>

#include "tests/sim/scenario.h"

namespace muster::sim {

using Family = std::function<Scenario(uint64_t seed)>;

Scenario Small(uint64_t seed);

Fault RandomFault(const Scenario& scenario, int64_t at_message, Random& random);

// Each fault falls somewhere in the run that the ones before it make.
Scenario WithFaults(Scenario scenario, int count);

Scenario WithOneFault(uint64_t seed);

Scenario WithDelegates(uint64_t seed);

// One replica or daemon fails, and the others quit as they hear of it. No error
// may blame any of those.
Scenario Fragile(Scenario scenario);

Scenario Ring(uint64_t seed);

Scenario Overlapping(uint64_t seed);

}  // namespace muster::sim
