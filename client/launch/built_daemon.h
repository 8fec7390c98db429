// Where the build put musterd. An installed SDK must not look there, since by
// then the path may be anybody's, so its build links another copy of this.

#pragma once

namespace muster::client {

// Empty for an installed SDK.
const char* BuiltDaemon();

}  // namespace muster::client
