// Statuses as the exceptions of muster._errors, and back. It needs the GIL.

#pragma once

#include <utility>

#include "absl/status/statusor.h"
#include "client/python/native/gil.h"

namespace muster::python {

void Check(const absl::Status& status);

template <typename T>
T ValueOf(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Of what muster._errors.describe gives, or OK for None.
absl::Status StatusFrom(nb::handle description);

}  // namespace muster::python
