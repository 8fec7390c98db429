// Where the Python program is: the site of a call, and the frames that the
// daemon asks for. muster/_frames.py decides which frames are the user's.

#pragma once

#include "client/python/native/gil.h"
#include "muster/call_site.h"

namespace muster::python {

// The user's innermost frame on this thread. It needs the GIL.
CallSite CallersSite();

void BindFrames(nb::module_& module);

}  // namespace muster::python
