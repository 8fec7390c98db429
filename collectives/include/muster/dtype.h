// Element types, and the reductions that apply to them.

#pragma once

#include <array>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace muster {

// The values are those of muster.v1.DType.
enum class DType : uint8_t {
  kBool = 1,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  // These are only moved. No reduction takes them.
  kFloat8E4M3FN,
  kFloat8E4M3FNUZ,
  kFloat8E5M2,
  kFloat8E5M2FNUZ,
  kFloat8E8M0FNU,
};

// The values are those of muster.v1.ReduceOp.
enum class ReduceOp : uint8_t {
  kSum,
  kMean,
  kProd,
  kMin,
  kMax,
  kAnd,
  kOr,
  kXor,
};

// Bytes per element, or 0 for a value that is no DType.
constexpr int64_t SizeOf(DType dtype) {
  constexpr std::array<int8_t, 21> kSizes = {0, 1, 1, 2, 4,  8, 1, 2, 4, 8, 2,
                                             2, 4, 8, 8, 16, 1, 1, 1, 1, 1};
  const auto index = static_cast<size_t>(dtype);
  return index < kSizes.size() ? kSizes[index] : 0;
}

constexpr bool IsFloat8(DType dtype) {
  return dtype >= DType::kFloat8E4M3FN && dtype <= DType::kFloat8E8M0FNU;
}

// NumPy's name for the type ("float32"), and back.
absl::string_view NameOf(DType dtype);
absl::StatusOr<DType> ParseDType(absl::string_view name);

// "sum", "mean", "prod", "min", "max", "and", "or" or "xor", and back.
absl::string_view NameOf(ReduceOp op);
absl::StatusOr<ReduceOp> ParseReduceOp(absl::string_view name);

// The C++ types that have a DType.
template <typename T>
concept Element = std::is_integral_v<T> || std::is_same_v<T, float> ||
    std::is_same_v<T, double> || std::is_same_v<T, std::complex<float>> ||
    std::is_same_v<T, std::complex<double>>;

// The DType of a C++ type. Floats of 8 and 16 bits have no C++20 type: name
// their DType when you wrap them.
template <typename T>
constexpr DType DTypeOf() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::kBool;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) == 1) {
    return std::is_signed_v<T> ? DType::kInt8 : DType::kUInt8;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) == 2) {
    return std::is_signed_v<T> ? DType::kInt16 : DType::kUInt16;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) == 4) {
    return std::is_signed_v<T> ? DType::kInt32 : DType::kUInt32;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) == 8) {
    return std::is_signed_v<T> ? DType::kInt64 : DType::kUInt64;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::kFloat32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::kFloat64;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return DType::kComplex64;
  } else {
    static_assert(std::is_same_v<T, std::complex<double>>,
                  "muster has no dtype for this type");
    return DType::kComplex128;
  }
}

}  // namespace muster
