#include "tests/support/cases.h"

#include <algorithm>
#include <fstream>
#include <utility>

#include "tests/support/canvas.h"

namespace muster::test {

std::map<int, std::vector<Json>> ReadCases() {
  std::map<int, std::vector<Json>> cases;
  std::ifstream file(MUSTER_TEST_CASES "/tensorflow/cases.jsonl");
  for (std::string line; std::getline(file, line);) {
    Json call = Json::parse(line);
    const int replicas = call.at("replicas").get<int>();
    cases[replicas].push_back(std::move(call));
  }
  return cases;
}

Array ParseDense(const Json& value) {
  Array array = {ParseDType(value.at("dtype").get<std::string>()).value(),
                 value.at("shape").get<std::vector<int64_t>>()};
  for (const Json& element : value.at("data")) {
    if (element.is_string()) {
      array.AppendFloat(std::stod(element.get<std::string>()));
    } else if (element.is_boolean()) {
      array.AppendInteger(element.get<bool>() ? 1 : 0);
    } else if (IsIntegral(array.dtype)) {
      array.AppendInteger(element.get<int64_t>());
    } else {
      array.AppendFloat(element.get<double>());
    }
  }
  return array;
}

std::vector<Array> ParseList(const Json& value) {
  if (!value.is_array()) return {ParseDense(value)};
  std::vector<Array> arrays(value.size());
  std::transform(value.begin(), value.end(), arrays.begin(), ParseDense);
  return arrays;
}

TensorView ParseTensor(const Json& value, std::optional<Gpu> gpu) {
  return Tensor::CopyOf(ViewOf(ParseDense(value)), gpu).value();
}

Value ParseValue(const Json& value, std::optional<Gpu> gpu) {
  if (!value.contains("indices")) return ParseTensor(value, gpu);
  const auto shape = value.at("dense_shape").get<std::vector<int64_t>>();
  return IndexedSlices{ParseTensor(value.at("values"), gpu),
                       ParseTensor(value.at("indices"), gpu),
                       Shape(shape.begin(), shape.end())};
}

testing::AssertionResult FailedAs(const absl::Status& status,
                                  const Json& error) {
  const auto code = error.at("code").get<std::string>();
  if (absl::StatusCodeToString(status.code()) == code) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "expected " << code << ", but got " << status;
}

}  // namespace muster::test
