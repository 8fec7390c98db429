// The rules by which the SDK and the interpreter share threads.
//
// The SDK's own threads never take the GIL while they hold a lock, and a Python
// thread never waits in the SDK with it. A thread that wants the GIL while the
// interpreter exits sleeps for good: Python would unwind it through code that
// cannot be unwound.

#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "absl/functional/function_ref.h"

namespace muster::python {

namespace nb = nanobind;

// Runs `work` without the GIL. A signal handler that raises meanwhile
// interrupts the SDK's waits, and its exception is thrown once `work` has
// returned. `on_signal`, if given, runs with the GIL at that moment.
void Release(absl::FunctionRef<void()> work, nb::handle on_signal = {});

template <typename Work>
auto WithoutGil(Work work, nb::handle on_signal = {}) {
  std::optional<std::invoke_result_t<Work&>> result;
  Release([&] { result.emplace(work()); }, on_signal);
  return *std::move(result);
}

// From any thread that holds none of the SDK's locks.
void WithGil(absl::FunctionRef<void()> work);

// A reference that may be dropped on any thread. It takes effect at the next
// DropReleased, which needs the GIL.
std::shared_ptr<const void> Keep(nb::handle object);
void DropReleased();

}  // namespace muster::python
