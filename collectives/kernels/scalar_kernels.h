// The rarer reduction loops, in plain C++. Only kernels.cc includes this.
//
// They are compiled once, for the baseline processor. That also keeps x86's
// fused multiply-add away from complex products, for which GCC's vectoriser
// picks it even under -ffp-contract=off.

#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

namespace muster::collectives::scalar {

template <typename T>
T Load(const std::byte* values, int64_t index) {
  T value;
  std::memcpy(&value, values + index * int64_t{sizeof(T)}, sizeof(T));
  return value;
}

template <typename T>
void Store(T value, std::byte* values, int64_t index) {
  std::memcpy(values + index * int64_t{sizeof(T)}, &value, sizeof(T));
}

template <typename T>
void WidenToDouble(const std::byte* inputs, std::byte* accumulators,
                   int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (std::is_same_v<T, bool>) {
      Store(static_cast<double>(inputs[i] != std::byte{0}), accumulators, i);
    } else {
      Store(static_cast<double>(Load<T>(inputs, i)), accumulators, i);
    }
  }
}

template <typename Unsigned>
void MultiplyIntegers(const std::byte* left, const std::byte* right,
                      std::byte* result, std::byte* mirror, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    // Narrow operands would be promoted to int, which may not overflow.
    const uint64_t a = Load<Unsigned>(left, i);
    Store(static_cast<Unsigned>(a * Load<Unsigned>(right, i)), result, i);
  }
  if (mirror != nullptr) std::memcpy(mirror, result, count * sizeof(Unsigned));
}

template <typename Part>
void MultiplyComplex(const std::byte* left, const std::byte* right,
                     std::byte* result, std::byte* mirror, int64_t count) {
  const auto canonical = [](Part value) {
    return std::isnan(value) ? std::numeric_limits<Part>::quiet_NaN() : value;
  };
  for (int64_t i = 0; i < 2 * count; i += 2) {
    const Part a = Load<Part>(left, i);
    const Part b = Load<Part>(left, i + 1);
    const Part c = Load<Part>(right, i);
    const Part d = Load<Part>(right, i + 1);
    Store(canonical(a * c - b * d), result, i);
    Store(canonical(a * d + b * c), result, i + 1);
  }
  if (mirror != nullptr) std::memcpy(mirror, result, 2 * count * sizeof(Part));
}

}  // namespace muster::collectives::scalar
