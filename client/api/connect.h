// How a replica finds its daemon, and the quickest channel to it.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "client/session/session.h"
#include "muster/options.h"

namespace muster::client {

// As Group::Connect.
absl::StatusOr<std::shared_ptr<Session>> Connect(const ConnectOptions& given);

}  // namespace muster::client
