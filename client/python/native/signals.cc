// What lets Ctrl-C, and muster's errors, out of a wait in PyTorch's C++.

#include <nanobind/nanobind.h>

#include <atomic>
#include <csignal>

#include "absl/cleanup/cleanup.h"
#include "client/python/native/bindings.h"

namespace muster::python {
namespace {

std::atomic<int> sigints = 0;
// The GIL guards these two.
int sigint_watchers = 0;
struct sigaction pythons_action = {};

void CountSigint(int number) {
  ++sigints;
  pythons_action.sa_handler(number);
}

// Python tells only its main thread of a signal. The handler that counts them
// is in place only meanwhile, and only in front of a plain one such as
// Python's.
bool RepeatUnlessSigint(nb::handle is_done) {
  struct sigaction action = {};
  sigaction(SIGINT, nullptr, &action);
  if (sigint_watchers++ == 0 && (action.sa_flags & SA_SIGINFO) == 0 &&
      action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN) {
    pythons_action = action;
    action.sa_handler = CountSigint;
    sigaction(SIGINT, &action, nullptr);
  }
  const absl::Cleanup restore = [] {
    struct sigaction current = {};
    sigaction(SIGINT, nullptr, &current);
    if (--sigint_watchers == 0 && current.sa_handler == CountSigint)
      sigaction(SIGINT, &pythons_action, nullptr);
  };
  for (const int before = sigints; sigints == before;) {
    if (nb::cast<bool>(is_done())) return true;
  }
  return false;
}

// An exception that no Python frame has raised has no traceback.
nb::object ReturnOrRaise(nb::handle function, nb::handle argument) {
  nb::object result = function(argument);
  if (!PyExceptionInstance_Check(result.ptr())) return result;
  PyErr_SetObject(result.type().ptr(), result.ptr());
  throw nb::python_error();
}

}  // namespace

void BindSignals(nb::module_& module) {
  module.def("repeat_unless_sigint", RepeatUnlessSigint);
  module.def("return_or_raise", ReturnOrRaise);
}

}  // namespace muster::python
