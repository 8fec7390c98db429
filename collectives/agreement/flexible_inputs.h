// The step of the roll call in which flexible inputs take their dtypes and
// shapes from the other replicas. It is pure, so every worker finds the same.

#pragma once

#include <vector>

#include "collectives/agreement/descriptor.h"
#include "collectives/agreement/mismatch.h"

namespace muster::collectives {

struct Adapted {
  // An input that cannot adapt is as it was, and so shows as a mismatch.
  Table table;
  // The ranks whose inputs would change their meaning, as integers that wrap
  // do.
  std::vector<Finding> objections;
};

// The descriptors have passed Validate. Ranks outside the call are null.
Adapted AdaptInputs(const Table& table);

// Whether a replica that described `given` must make other bytes for `adapted`.
bool MustConvert(const Descriptor& given, const Descriptor& adapted);

}  // namespace muster::collectives
