#include "client/python/native/gil.h"

#include <unistd.h>

#include <atomic>

#include "absl/cleanup/cleanup.h"
#include "client/os/interruption.h"

namespace muster::python {
namespace {

// Without a lock, which a forked child could inherit held.
struct Released {
  PyObject* object = nullptr;
  Released* next = nullptr;
};
std::atomic<Released*> released = nullptr;

template <typename Take>
auto TakeGil(Take take) {
  try {
    return take();
  } catch (...) {  // pthread_exit, up to Python 3.13.
    for (;;) pause();
  }
}

}  // namespace

void Release(absl::FunctionRef<void()> work, nb::handle on_signal) {
  std::optional<nb::python_error> raised;
  {
    const client::Interruption interruption([&] {
      WithGil([&] {
        if (PyErr_CheckSignals() == 0) return;
        raised.emplace();
        if (on_signal.is_valid()) on_signal();
      });
      return raised.has_value();
    });
    const absl::Cleanup retake = [state = PyEval_SaveThread()] {
      TakeGil([state] { PyEval_RestoreThread(state); });
    };
    work();
  }
  DropReleased();
  if (raised) throw *std::move(raised);
}

void WithGil(absl::FunctionRef<void()> work) {
  // Late in the interpreter's exit, asking for the GIL would crash. The thread
  // that runs the exit keeps its state for as long as it runs any code.
  while (!Py_IsInitialized() && PyGILState_GetThisThreadState() == nullptr)
    pause();
  const PyGILState_STATE state = TakeGil(PyGILState_Ensure);
  // Python code gives the GIL up now and then, and so may be unwound too.
  try {
    work();
  } catch (const std::exception&) {
    PyGILState_Release(state);
    throw;
  } catch (...) {
    for (;;) pause();
  }
  PyGILState_Release(state);
}

std::shared_ptr<const void> Keep(nb::handle object) {
  return std::shared_ptr<Released>(
      new Released{object.inc_ref().ptr()}, [](Released* node) {
        node->next = released;
        while (!released.compare_exchange_weak(node->next, node)) {
        }
      });
}

void DropReleased() {
  for (Released* node = released.exchange(nullptr); node != nullptr;) {
    const std::unique_ptr<Released> dropped(std::exchange(node, node->next));
    Py_DECREF(dropped->object);
  }
}

}  // namespace muster::python
