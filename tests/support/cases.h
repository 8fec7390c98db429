// The calls recorded from TensorFlow, whose form
// tests/cases/tensorflow/README.md describes. Thread-safe.

#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gtest/gtest.h"
#include "muster/nest.h"
#include "nlohmann/json.hpp"
#include "tests/support/reference.h"

namespace muster::test {

using Json = nlohmann::json;

// By their number of replicas.
std::map<int, std::vector<Json>> ReadCases();

Array ParseDense(const Json& value);
// A dense value that stands alone makes a list of one.
std::vector<Array> ParseList(const Json& value);

// These two own their memory. A Value is dense or sparse.
TensorView ParseTensor(const Json& value, std::optional<Gpu> gpu = {});
Value ParseValue(const Json& value, std::optional<Gpu> gpu = {});

// Whether `status` has the code of a case's `error` or `read_error`.
testing::AssertionResult FailedAs(const absl::Status& status,
                                  const Json& error);

}  // namespace muster::test
