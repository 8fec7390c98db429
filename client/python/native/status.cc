#include "client/python/native/status.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <vector>

#include "collectives/base/errors.h"
#include "muster/error.h"

namespace muster::python {

void Check(const absl::Status& status) {
  if (status.ok()) return;
  const nb::object error =
      nb::module_::import_("muster._errors")
          .attr("make_error")(
              absl::StatusCodeToString(status.code()),
              nb::bytes(status.message().data(), status.message().size()),
              RanksAtFault(status));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

absl::Status StatusFrom(nb::handle description) {
  if (description.is_none()) return absl::OkStatus();
  const auto name = nb::cast<std::string>(description[0]);
  auto code = static_cast<int>(absl::StatusCode::kUnauthenticated);
  while (code > 0 &&
         absl::StatusCodeToString(static_cast<absl::StatusCode>(code)) != name)
    --code;
  return collectives::FaultFromWire(code, nb::cast<std::string>(description[1]),
                                    nb::cast<std::vector<int>>(description[2]));
}

}  // namespace muster::python
