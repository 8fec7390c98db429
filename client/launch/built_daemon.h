// Where the build put musterd. An installed SDK must not look there, since by
// then the path may be anybody's, so its build links another copy of this.

#ifndef MUSTER_CLIENT_LAUNCH_BUILT_DAEMON_H_
#define MUSTER_CLIENT_LAUNCH_BUILT_DAEMON_H_

namespace muster::client {

// Empty for an installed SDK.
const char* BuiltDaemon();

}  // namespace muster::client

#endif  // MUSTER_CLIENT_LAUNCH_BUILT_DAEMON_H_
