// muster's releases, as they bear on who can talk to whom.

#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace muster::cluster {

// This build's, such as "0.2.0".
absl::string_view Release();

// Of the other side, for a message. The first release did not say its own.
std::string DescribeRelease(absl::string_view said);

}  // namespace muster::cluster
