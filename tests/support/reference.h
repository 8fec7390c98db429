// What the collectives must return, worked out an element at a time. It takes
// only the names of dtypes and reductions from muster. Thread-safe.

#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "muster/dtype.h"

namespace muster::test {

inline constexpr int kDTypes = 15;
inline constexpr int kReductions = 8;

inline int64_t Below(int64_t limit, std::mt19937_64& random) {
  return static_cast<int64_t>(random() % limit);
}

// A tensor that owns its elements, in row-major order.
struct Array {
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  std::string bytes;

  // Rounds or wraps `value` to the dtype. A complex element takes two.
  void AppendFloat(double value);
  void AppendInteger(int64_t value);

  bool operator==(const Array&) const = default;
};

int64_t WidthOf(DType dtype);
bool IsIntegral(DType dtype);
bool HasMeaning(DType dtype, ReduceOp op);

// A finite number. A complex element is two.
double FloatAt(const Array& array, int64_t index);

Array MakeArray(DType dtype, std::vector<int64_t> shape,
                const std::vector<double>& values);

// Floats use all their bits, so that the order of a reduction shows. If
// `exact`, they are such that up to eight reduce to the same bits in any order.
Array RandomArray(DType dtype, std::vector<int64_t> shape, bool exact,
                  std::mt19937_64& random);

// One for each rank, of which none is exact.
std::vector<Array> RandomParts(int replicas, DType dtype,
                               const std::vector<int64_t>& shape,
                               std::mt19937_64& random);

// `parts` are by rank.
Array Gather(const std::vector<Array>& parts, int axis);
// Folds each worker's devices in order, and then the workers in order.
Array Reduce(const std::vector<Array>& parts, ReduceOp op,
             const std::vector<int>& devices);
// The indices [begin, begin + length) of `axis`.
Array Slice(const Array& array, int axis, int64_t begin, int64_t length);
// Adds each row of `values` to the row of zeros that its index names.
Array Densify(const Array& values, const Array& indices, int64_t rows);

}  // namespace muster::test
