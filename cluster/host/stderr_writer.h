// Writes to standard error for threads that must not block. That may be a pipe
// that nobody reads, or a terminal that is paused. Thread-safe.

#pragma once

#include <string>

namespace muster::cluster {

// Returns once the text is written, or as soon as standard error has no room.
// The text then follows when there is room, unless 1 MiB waits already.
void WriteToStderr(std::string text);

}  // namespace muster::cluster
