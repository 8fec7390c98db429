#include "client/launch/built_daemon.h"

namespace muster::client {

const char* BuiltDaemon() { return MUSTER_BUILT_DAEMON; }

}  // namespace muster::client
