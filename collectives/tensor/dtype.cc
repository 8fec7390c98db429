#include "muster/dtype.h"

#include <array>
#include <cstddef>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "muster/hint.h"

namespace muster {
namespace {

// Indexed by DType, less one.
constexpr std::array<absl::string_view, 20> kDTypeNames = {"bool",
                                                           "int8",
                                                           "int16",
                                                           "int32",
                                                           "int64",
                                                           "uint8",
                                                           "uint16",
                                                           "uint32",
                                                           "uint64",
                                                           "float16",
                                                           "bfloat16",
                                                           "float32",
                                                           "float64",
                                                           "complex64",
                                                           "complex128",
                                                           "float8_e4m3fn",
                                                           "float8_e4m3fnuz",
                                                           "float8_e5m2",
                                                           "float8_e5m2fnuz",
                                                           "float8_e8m0fnu"};

constexpr std::array<absl::string_view, 8> kOpNames = {
    "sum", "mean", "prod", "min", "max", "and", "or", "xor"};

constexpr std::array<absl::string_view, 3> kHintNames = {"auto", "ring",
                                                         "nccl"};

template <typename Enum, size_t kCount>
absl::StatusOr<Enum> Parse(absl::string_view what, absl::string_view name,
                           const std::array<absl::string_view, kCount>& names,
                           size_t first_value) {
  for (size_t i = 0; i < kCount; ++i) {
    if (absl::EqualsIgnoreCase(names[i], name))
      return static_cast<Enum>(first_value + i);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("Unknown ", what, " \"", name, "\": choose from ",
                   absl::StrJoin(names, ", "), "."));
}

}  // namespace

absl::string_view NameOf(DType dtype) {
  const size_t index = static_cast<size_t>(dtype) - 1;
  return index < kDTypeNames.size() ? kDTypeNames[index] : "unknown";
}

absl::StatusOr<DType> ParseDType(absl::string_view name) {
  return Parse<DType>("dtype", name, kDTypeNames, 1);
}

absl::string_view NameOf(ReduceOp op) {
  const auto index = static_cast<size_t>(op);
  return index < kOpNames.size() ? kOpNames[index] : "unknown";
}

absl::StatusOr<ReduceOp> ParseReduceOp(absl::string_view name) {
  return Parse<ReduceOp>("reduction", name, kOpNames, 0);
}

absl::string_view NameOf(Hint hint) {
  const auto index = static_cast<size_t>(hint);
  return index < kHintNames.size() ? kHintNames[index] : "unknown";
}

absl::StatusOr<Hint> ParseHint(absl::string_view name) {
  return Parse<Hint>("hint", name, kHintNames, 0);
}

}  // namespace muster
