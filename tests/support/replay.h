// Replays a call that was recorded from TensorFlow, and expects its results.

#pragma once

#include "muster/strategy.h"
#include "tests/support/cases.h"

namespace muster::test {

// Each replica's inputs are on its device, and its results must be too. A
// result may be off by the call's "tolerance", if it has one.
void Replay(Strategy& strategy, const Json& call);

}  // namespace muster::test
