// Tells the Python threads that run callbacks which calls have ended. Both
// functions need the GIL.

#pragma once

#include <cstdint>

#include "client/session/session.h"

namespace muster::python {

void NotifyWhenDone(client::Session& session, client::Call& call,
                    int64_t token);
// Waits for the token of a call that has ended.
int64_t NextDone();

}  // namespace muster::python
