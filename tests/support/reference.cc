#include "tests/support/reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

namespace muster::test {
namespace {

bool IsSigned(DType dtype) {
  return dtype >= DType::kInt8 && dtype <= DType::kInt64;
}
bool IsComplex(DType dtype) { return dtype >= DType::kComplex64; }

// A complex element is two numbers, and any other is one.
int64_t NumberWidth(DType dtype) {
  return WidthOf(dtype) / (IsComplex(dtype) ? 2 : 1);
}

int64_t Product(const std::vector<int64_t>& shape, size_t dimensions) {
  int64_t product = 1;
  for (size_t i = 0; i < dimensions; ++i) product *= shape[i];
  return product;
}

// A 16-bit float: a sign, an exponent, and `fraction_bits` of fraction.
class HalfFormat {
 public:
  explicit HalfFormat(DType dtype)
      : fraction_bits_(dtype == DType::kFloat16 ? 10 : 7),
        bias_((1 << (14 - fraction_bits_)) - 1),
        infinity_((2 * bias_ + 1) << fraction_bits_) {}

  int Encode(double value) const {
    if (std::isnan(value)) return infinity_ | 1 << (fraction_bits_ - 1);
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isinf(value)) return sign | infinity_;
    if (value == 0) return sign;
    const int exponent = std::max(std::ilogb(value), 1 - bias_);
    // The leading one, and any carry from rounding, spill into the exponent.
    const auto steps = static_cast<int>(
        std::nearbyint(std::ldexp(std::abs(value), fraction_bits_ - exponent)));
    return sign | std::min(infinity_,
                           ((exponent + bias_ - 1) << fraction_bits_) + steps);
  }

  // Of a finite number.
  double Decode(int bits) const {
    const int field = std::max((bits & 0x7fff) >> fraction_bits_, 1);
    const int steps = (bits & 0x7fff) - ((field - 1) << fraction_bits_);
    return std::ldexp((bits & 0x8000) != 0 ? -1.0 * steps : steps,
                      field - bias_ - fraction_bits_);
  }

 private:
  int fraction_bits_;
  int bias_;
  int infinity_;
};

template <typename T>
T Load(const Array& array, int64_t index) {
  T value;
  std::memcpy(&value, array.bytes.data() + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void Append(T value, size_t width, std::string& bytes) {
  bytes.append(reinterpret_cast<const char*>(&value), width);
}

// Signed values are extended to 64 bits.
uint64_t IntegerAt(const Array& array, int64_t index) {
  const int64_t width = WidthOf(array.dtype);
  uint64_t bits = 0;
  std::memcpy(&bits, array.bytes.data() + index * width, width);
  const uint64_t sign = IsSigned(array.dtype) ? 1ULL << (8 * width - 1) : 0;
  return (bits ^ sign) - sign;
}

uint64_t CombineIntegers(uint64_t a, uint64_t b, ReduceOp op, bool is_signed) {
  const bool less =
      is_signed ? static_cast<int64_t>(a) < static_cast<int64_t>(b) : a < b;
  if (op == ReduceOp::kMin) return less ? a : b;
  if (op == ReduceOp::kMax) return less ? b : a;
  if (op == ReduceOp::kProd) return a * b;
  if (op == ReduceOp::kAnd) return a & b;
  if (op == ReduceOp::kOr) return a | b;
  return op == ReduceOp::kXor ? a ^ b : a + b;
}

template <typename T>
struct Number {
  T real = 0;
  T imaginary = 0;
};

template <typename T>
Number<T> Combine(Number<T> a, Number<T> b, ReduceOp op) {
  if (op == ReduceOp::kMin) return a.real < b.real ? a : b;
  if (op == ReduceOp::kMax) return a.real > b.real ? a : b;
  if (op != ReduceOp::kProd)
    return {a.real + b.real, a.imaginary + b.imaginary};
  return {a.real * b.real - a.imaginary * b.imaginary,
          a.real * b.imaginary + a.imaginary * b.real};
}

// Appends one element of a reduction that accumulates in T.
template <typename T>
void ReduceFloats(const std::vector<Array>& parts, int64_t index, ReduceOp op,
                  const std::vector<int>& devices, Array& result) {
  const bool complex = IsComplex(result.dtype);
  auto part = parts.begin();
  const auto next = [&]() -> Number<T> {
    const Array& array = *part++;
    if (!complex) return {static_cast<T>(FloatAt(array, index))};
    return {Load<T>(array, 2 * index), Load<T>(array, 2 * index + 1)};
  };
  Number<T> total;
  for (size_t worker = 0; worker < devices.size(); ++worker) {
    Number<T> local = next();
    for (int i = 1; i < devices[worker]; ++i)
      local = Combine(local, next(), op);
    total = worker == 0 ? local : Combine(total, local, op);
  }
  const auto divisor = static_cast<T>(op == ReduceOp::kMean ? parts.size() : 1);
  result.AppendFloat(total.real / divisor);
  if (complex) result.AppendFloat(total.imaginary / divisor);
}

}  // namespace

void Array::AppendFloat(double value) {
  if (IsIntegral(dtype)) return AppendInteger(static_cast<int64_t>(value));
  switch (NumberWidth(dtype)) {
    case 2:
      return Append(HalfFormat(dtype).Encode(value), 2, bytes);
    case 4:
      return Append(static_cast<float>(value), 4, bytes);
    default:
      return Append(value, 8, bytes);
  }
}

void Array::AppendInteger(int64_t value) {
  Append(dtype == DType::kBool ? int64_t{value != 0} : value, WidthOf(dtype),
         bytes);
}

int64_t WidthOf(DType dtype) {
  static constexpr int64_t kWidths[] = {0, 1, 1, 2, 4, 8, 1, 2,
                                        4, 8, 2, 2, 4, 8, 8, 16};
  return kWidths[static_cast<int>(dtype)];
}

bool IsIntegral(DType dtype) { return dtype <= DType::kUInt64; }

bool HasMeaning(DType dtype, ReduceOp op) {
  return IsIntegral(dtype) ||
         op <= (IsComplex(dtype) ? ReduceOp::kProd : ReduceOp::kMax);
}

double FloatAt(const Array& array, int64_t index) {
  if (IsIntegral(array.dtype)) {
    const uint64_t bits = IntegerAt(array, index);
    return IsSigned(array.dtype)
               ? static_cast<double>(static_cast<int64_t>(bits))
               : static_cast<double>(bits);
  }
  switch (NumberWidth(array.dtype)) {
    case 2:
      return HalfFormat(array.dtype).Decode(Load<uint16_t>(array, index));
    case 4:
      return Load<float>(array, index);
    default:
      return Load<double>(array, index);
  }
}

Array MakeArray(DType dtype, std::vector<int64_t> shape,
                const std::vector<double>& values) {
  Array array = {dtype, std::move(shape)};
  for (const double value : values) array.AppendFloat(value);
  return array;
}

Array RandomArray(DType dtype, std::vector<int64_t> shape, bool exact,
                  std::mt19937_64& random) {
  Array array = {dtype, std::move(shape)};
  for (int64_t i = Product(array.shape, array.shape.size()); i > 0; --i) {
    const auto bits = static_cast<int64_t>(random());
    const double sign = bits < 0 ? -1 : 1;
    if (dtype == DType::kBool) {
      array.AppendInteger(bits & 1);
    } else if (IsIntegral(dtype)) {
      array.AppendInteger(exact ? bits & 0xffffffff : bits);
    } else if (exact) {
      // No power of 2 + i has a zero part, whose sign the order could change.
      const double scale = sign * static_cast<double>(1 + (bits & 3));
      array.AppendFloat(2 * scale);
      if (IsComplex(dtype)) array.AppendFloat(scale);
    } else {
      std::uniform_real_distribution<double> magnitude(0.1, 3);
      array.AppendFloat(sign * magnitude(random));
      if (IsComplex(dtype)) array.AppendFloat(magnitude(random) - 1.5);
    }
  }
  return array;
}

std::vector<Array> RandomParts(int replicas, DType dtype,
                               const std::vector<int64_t>& shape,
                               std::mt19937_64& random) {
  std::vector<Array> parts(replicas);
  for (Array& part : parts) part = RandomArray(dtype, shape, false, random);
  return parts;
}

Array Gather(const std::vector<Array>& parts, int axis) {
  Array result = {parts[0].dtype, parts[0].shape};
  if (axis < 0) axis += static_cast<int>(result.shape.size());
  result.shape[axis] = 0;
  for (const Array& part : parts) result.shape[axis] += part.shape[axis];
  const int64_t rows = Product(result.shape, axis);
  for (int64_t row = 0; row < rows; ++row) {
    for (const Array& part : parts) {
      const size_t length = part.bytes.size() / rows;
      result.bytes.append(part.bytes, row * length, length);
    }
  }
  return result;
}

Array Reduce(const std::vector<Array>& parts, ReduceOp op,
             const std::vector<int>& devices) {
  const DType dtype = parts[0].dtype;
  const bool widens = IsIntegral(dtype) && op == ReduceOp::kMean;
  Array result = {widens ? DType::kFloat64 : dtype, parts[0].shape};
  const int64_t count = Product(result.shape, result.shape.size());
  for (int64_t i = 0; i < count; ++i) {
    if (IsIntegral(result.dtype)) {
      uint64_t total = IntegerAt(parts[0], i);
      for (size_t rank = 1; rank < parts.size(); ++rank) {
        total = CombineIntegers(total, IntegerAt(parts[rank], i), op,
                                IsSigned(dtype));
      }
      result.AppendInteger(static_cast<int64_t>(total));
    } else if (NumberWidth(result.dtype) == 8) {
      ReduceFloats<double>(parts, i, op, devices, result);
    } else {
      ReduceFloats<float>(parts, i, op, devices, result);
    }
  }
  return result;
}

Array Slice(const Array& array, int axis, int64_t begin, int64_t length) {
  Array result = {array.dtype, array.shape};
  if (axis < 0) axis += static_cast<int>(result.shape.size());
  result.shape[axis] = length;
  if (array.bytes.empty()) return result;
  const int64_t rows = Product(array.shape, axis);
  const int64_t step = std::ssize(array.bytes) / rows / array.shape[axis];
  for (int64_t row = 0; row < rows; ++row) {
    result.bytes.append(array.bytes, (row * array.shape[axis] + begin) * step,
                        length * step);
  }
  return result;
}

Array Densify(const Array& values, const Array& indices, int64_t rows) {
  Array zeros = {values.dtype, values.shape};
  zeros.shape[0] = 1;
  zeros.bytes.resize(Product(zeros.shape, zeros.shape.size()) *
                     WidthOf(values.dtype));
  std::vector<std::vector<Array>> terms(rows, {zeros});
  for (int64_t i = 0; i < indices.shape[0]; ++i) {
    terms.at(IntegerAt(indices, i)).push_back(Slice(values, 0, i, 1));
  }
  Array result = {values.dtype, values.shape};
  result.shape[0] = rows;
  for (const std::vector<Array>& row : terms) {
    result.bytes +=
        Reduce(row, ReduceOp::kSum, {static_cast<int>(row.size())}).bytes;
  }
  return result;
}

}  // namespace muster::test
