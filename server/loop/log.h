// The daemon's log: lines on standard error, with the time and the task.
// Whatever a message quotes is made printable. Thread-safe, once ConfigureLog
// has returned.

#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace muster::server {

void ConfigureLog(std::string task, bool quiet);

// What a replica hears of too, or needs no action. --quiet leaves it out.
void LogInfo(absl::string_view message);
void LogError(absl::string_view message);

}  // namespace muster::server
