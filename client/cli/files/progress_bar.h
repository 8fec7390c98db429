// Shows a long call's progress on stderr, if a person is there to see it.

#pragma once

#include "absl/strings/string_view.h"
#include "muster/future.h"

namespace muster::cli {

// Returns when the call has ended. A call that lasts draws a bar if
// MUSTER_PROGRESS is 1, or if it is not set and stderr is a terminal.
void AwaitWithProgress(const AnyFuture& call, absl::string_view title);

}  // namespace muster::cli
