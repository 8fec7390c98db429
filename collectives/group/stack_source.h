// The seam through which a worker's groups learn where its replicas' programs
// are. No method blocks or calls back.

#pragma once

#include <optional>

#include "absl/time/time.h"
#include "collectives/base/ids.h"
#include "collectives/base/stack.h"

namespace muster::collectives {

// How long a replica has to answer.
inline constexpr absl::Duration kStackPatience = absl::Milliseconds(250);

class StackSource {
 public:
  // The answer also brings CallBuffers::Awaited up to date.
  virtual void Ask(WorldRank rank, absl::Time now) = 0;
  // For an Ask at the time `asked`. Nothing while the answer may yet come.
  virtual std::optional<Stack> Find(WorldRank rank, absl::Time asked,
                                    absl::Time now) const = 0;

 protected:
  ~StackSource() = default;
};

}  // namespace muster::collectives
