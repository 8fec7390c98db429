#include "collectives/kernels/kernels.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <random>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "muster/dtype.h"

namespace muster::collectives {
namespace {

using Bytes = std::vector<std::byte>;
using enum ReduceOp;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <typename T>
T Get(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
void Put(T value, std::byte* to) {
  std::memcpy(to, &value, sizeof(T));
}

template <typename T>
T Canonical(T value) {
  return std::isnan(value) ? std::numeric_limits<T>::quiet_NaN() : value;
}

// A 16-bit float by its definition, without the kernels' tricks on bits.
struct HalfFormat {
  DType dtype;
  int mantissa_bits;
  int bias;

  int Infinity() const { return (2 * bias + 1) << mantissa_bits; }

  double Magnitude(int bits) const {
    const int exponent = bits >> mantissa_bits;
    const int unit = 1 << mantissa_bits;
    return std::ldexp(bits % unit + (exponent > 0 ? unit : 0),
                      std::max(exponent, 1) - bias - mantissa_bits);
  }

  float Decode(uint16_t bits) const {
    const int magnitude = bits & 0x7FFF;
    if (magnitude > Infinity()) return std::nanf("");
    const float value = magnitude == Infinity()
                            ? kInfinity
                            : static_cast<float>(Magnitude(magnitude));
    return bits == magnitude ? value : -value;
  }

  uint16_t Encode(float value) const {
    if (std::isnan(value)) return Infinity() | 1 << (mantissa_bits - 1);
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isinf(value)) return sign | Infinity();
    const int exponent = std::max(std::ilogb(value), 1 - bias);
    // nearbyint rounds ties to even. A carry runs on into the exponent.
    const auto units = static_cast<int>(std::nearbyint(
        std::ldexp(double{std::abs(value)}, mantissa_bits - exponent)));
    return sign | std::min(((exponent + bias - 1) << mantissa_bits) + units,
                           Infinity());
  }
};
constexpr HalfFormat kFloat16 = {DType::kFloat16, 10, 15};
constexpr HalfFormat kBFloat16 = {DType::kBFloat16, 7, 127};

// The references below reduce the elements at `a` and `b` into `out`. They
// return false for a reduction that has no meaning. A mean divides by three,
// whose reciprocal is inexact.
constexpr int kReplicas = 3;
using Reference = bool (*)(ReduceOp op, const std::byte* a, const std::byte* b,
                           std::byte* out);

bool ReduceBools(ReduceOp op, const std::byte* a, const std::byte* b,
                 std::byte* out) {
  const int trues = (*a != std::byte{0} ? 1 : 0) + (*b != std::byte{0} ? 1 : 0);
  if (op == kMean) {
    Put(static_cast<double>(trues) / kReplicas, out);
  } else if (op == kXor) {
    Put(trues == 1, out);
  } else {
    Put(op == kSum || op == kMax || op == kOr ? trues > 0 : trues == 2, out);
  }
  return true;
}

template <typename T>
bool ReduceIntegers(ReduceOp op, const std::byte* a, const std::byte* b,
                    std::byte* out) {
  const T x = Get<T>(a);
  const T y = Get<T>(b);
  T result = 0;
  if (op == kSum) __builtin_add_overflow(x, y, &result);
  if (op == kProd) __builtin_mul_overflow(x, y, &result);
  if (op == kMin) result = std::min(x, y);
  if (op == kMax) result = std::max(x, y);
  if (op == kAnd) result = x & y;
  if (op == kOr) result = x | y;
  if (op == kXor) result = x ^ y;
  Put(result, out);
  if (op == kMean) {
    Put((static_cast<double>(x) + static_cast<double>(y)) / kReplicas, out);
  }
  return true;
}

template <typename T>
T Arithmetic(ReduceOp op, T x, T y) {
  if (op == kSum) return Canonical(x + y);
  if (op == kMean) return Canonical((x + y) / kReplicas);
  if (op == kProd || std::isnan(x) || std::isnan(y)) return Canonical(x * y);
  const bool x_is_less = x == y ? std::signbit(x) : x < y;
  return x_is_less == (op == kMin) ? x : y;
}

template <typename T>
bool ReduceFloats(ReduceOp op, const std::byte* a, const std::byte* b,
                  std::byte* out) {
  Put(Arithmetic(op, Get<T>(a), Get<T>(b)), out);
  return op <= kMax;
}

template <const HalfFormat& kFormat>
bool ReduceHalves(ReduceOp op, const std::byte* a, const std::byte* b,
                  std::byte* out) {
  Put(kFormat.Encode(Arithmetic(op, kFormat.Decode(Get<uint16_t>(a)),
                                kFormat.Decode(Get<uint16_t>(b)))),
      out);
  return op <= kMax;
}

template <typename T>
bool ReduceComplex(ReduceOp op, const std::byte* a, const std::byte* b,
                   std::byte* out) {
  const auto x = Get<std::complex<T>>(a);
  const auto y = Get<std::complex<T>>(b);
  if (op == kProd) {
    Put(Canonical(x.real() * y.real() - x.imag() * y.imag()), out);
    Put(Canonical(x.real() * y.imag() + x.imag() * y.real()), out + sizeof(T));
  } else {
    Put(Arithmetic(op, x.real(), y.real()), out);
    Put(Arithmetic(op, x.imag(), y.imag()), out + sizeof(T));
  }
  return op <= kProd;
}

struct Case {
  DType dtype;
  Reference reference;
  // Of each real number in an element; zero for integers and bool.
  int mantissa_bits = 0;
  int parts = 1;
};
constexpr Case kCases[] = {
    {DType::kBool, ReduceBools},
    {DType::kInt8, ReduceIntegers<int8_t>},
    {DType::kInt16, ReduceIntegers<int16_t>},
    {DType::kInt32, ReduceIntegers<int32_t>},
    {DType::kInt64, ReduceIntegers<int64_t>},
    {DType::kUInt8, ReduceIntegers<uint8_t>},
    {DType::kUInt16, ReduceIntegers<uint16_t>},
    {DType::kUInt32, ReduceIntegers<uint32_t>},
    {DType::kUInt64, ReduceIntegers<uint64_t>},
    {DType::kFloat16, ReduceHalves<kFloat16>, 10},
    {DType::kBFloat16, ReduceHalves<kBFloat16>, 7},
    {DType::kFloat32, ReduceFloats<float>, 23},
    {DType::kFloat64, ReduceFloats<double>, 52},
    {DType::kComplex64, ReduceComplex<float>, 23, 2},
    {DType::kComplex128, ReduceComplex<double>, 52, 2},
};

// Rich in zeros, infinities, NaNs and subnormals of both signs, in values near
// one, and for integers in the extremes.
Bytes RandomElements(const Case& type, int64_t count, std::mt19937_64& random) {
  const int64_t size = SizeOf(type.dtype) / type.parts;
  const uint64_t sign = uint64_t{1} << (8 * size - 1);
  const uint64_t mantissa = (uint64_t{1} << type.mantissa_bits) - 1;
  const uint64_t exponent = sign - 1 - mantissa;
  const uint64_t one = (exponent >> 1) & exponent;
  Bytes bytes(count * SizeOf(type.dtype));
  for (size_t at = 0; at < bytes.size(); at += size) {
    const uint64_t any = random();
    const uint64_t fraction = any & mantissa;
    const uint64_t choices[] = {
        0,   0,        exponent,       exponent | fraction, any,
        any, fraction, one | fraction, one | fraction};
    const uint64_t bits = choices[random() % 9] | (random() & sign);
    std::memcpy(&bytes[at], &bits, size);
  }
  return bytes;
}

// Bytes at a chosen misalignment, between guards.
class Buffer {
 public:
  Buffer(int64_t size, int64_t misalignment)
      : size_(size), bytes_(size + 3 * kGuardBytes, kGuard) {
    const auto address = reinterpret_cast<uintptr_t>(bytes_.data());
    begin_ = kGuardBytes + static_cast<int64_t>((misalignment - address) % 64);
  }

  std::byte* data() { return bytes_.data() + begin_; }

  bool GuardsIntact() const {
    const auto is_guard = [](std::byte byte) { return byte == kGuard; };
    return std::all_of(bytes_.begin(), bytes_.begin() + begin_, is_guard) &&
           std::all_of(bytes_.begin() + begin_ + size_, bytes_.end(), is_guard);
  }

 private:
  static constexpr int64_t kGuardBytes = 64;
  static constexpr std::byte kGuard{0xA5};
  int64_t size_;
  int64_t begin_;
  Bytes bytes_;
};

Buffer Accumulators(const Kernel& kernel, const Bytes& inputs, int64_t count,
                    int64_t misalignment) {
  Buffer copy(count * SizeOf(kernel.input), misalignment);
  std::memcpy(copy.data(), inputs.data(), count * SizeOf(kernel.input));
  if (kernel.widen == nullptr) return copy;
  Buffer widened(count * SizeOf(kernel.accumulator), misalignment * 3);
  kernel.widen(copy.data(), widened.data(), count);
  return widened;
}

// Reduces the first `count` elements. The alignment of each buffer, and which
// operand takes the result or its mirror, vary with `variant`.
bool ReducesTo(const Bytes& expected, const Kernel& kernel, const Bytes& a,
               const Bytes& b, int64_t count, int64_t variant) {
  const int64_t output_bytes = count * SizeOf(kernel.output);
  Buffer buffers[] = {Accumulators(kernel, a, count, variant),
                      Accumulators(kernel, b, count, variant * 5),
                      {count * SizeOf(kernel.accumulator), variant * 7},
                      {output_bytes, variant * 9}};
  std::byte* result = buffers[variant % 3].data();
  std::byte* mirror =
      variant % 2 == 0 ? nullptr : buffers[(variant + 1) % 3].data();
  kernel.combine(buffers[0].data(), buffers[1].data(), result, mirror, count);
  if (mirror != nullptr &&
      std::memcmp(mirror, result, count * SizeOf(kernel.accumulator)) != 0)
    return false;
  if (kernel.finish != nullptr) {
    kernel.finish(result, buffers[3].data(), count, kReplicas);
    result = buffers[3].data();
  }
  return std::memcmp(result, expected.data(), output_bytes) == 0 &&
         std::all_of(std::begin(buffers), std::end(buffers),
                     [](const Buffer& each) { return each.GuardsIntact(); });
}

// The parameter is a Highway target.
class KernelsTest : public testing::TestWithParam<int64_t> {
 protected:
  KernelsTest() { hwy::SetSupportedTargetsForTest(GetParam()); }
  ~KernelsTest() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(Targets, KernelsTest,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) {
                           return hwy::TargetName(target.param);
                         });

TEST_P(KernelsTest, EveryReductionMatchesTheReference) {
  constexpr int64_t kCount = 2000;
  std::mt19937_64 random(1);
  for (const Case& type : kCases) {
    const Bytes a = RandomElements(type, kCount, random);
    const Bytes b = RandomElements(type, kCount, random);
    for (const ReduceOp op :
         {kSum, kMean, kProd, kMin, kMax, kAnd, kOr, kXor}) {
      SCOPED_TRACE(absl::StrCat(NameOf(op), " of ", NameOf(type.dtype)));
      const bool to_double = op == kMean && type.mantissa_bits == 0;
      const DType output = to_double ? DType::kFloat64 : type.dtype;
      const int64_t size = SizeOf(type.dtype);
      Bytes expected(kCount * SizeOf(output));
      bool meaningful = false;
      for (int64_t i = 0; i < kCount; ++i) {
        meaningful = type.reference(op, &a[i * size], &b[i * size],
                                    &expected[i * SizeOf(output)]);
      }

      const Kernel* kernel = FindKernel(type.dtype, op);
      ASSERT_EQ(kernel != nullptr, meaningful);
      if (kernel == nullptr) continue;
      const bool half = size == 2 && type.mantissa_bits > 0;
      ASSERT_EQ(kernel->input, type.dtype);
      ASSERT_EQ(kernel->accumulator, half ? DType::kFloat32 : output);
      ASSERT_EQ(kernel->output, output);
      ASSERT_EQ(kernel->widen != nullptr, half || to_double);
      ASSERT_EQ(kernel->finish != nullptr, half || op == kMean);

      ASSERT_TRUE(ReducesTo(expected, *kernel, a, b, kCount, 0));
      // Every tail of the widest vector and every alignment, in mixed pairs.
      for (int64_t count = 0; count < 130; ++count) {
        for (int64_t variant = count % 4; variant < 64; variant += 4) {
          ASSERT_TRUE(ReducesTo(expected, *kernel, a, b, count, variant))
              << "count " << count << ", variant " << variant;
        }
      }
    }
  }
}

TEST_P(KernelsTest, UnknownDTypesAndReductionsHaveNoKernel) {
  EXPECT_EQ(FindKernel(DType{0}, kSum), nullptr);
  EXPECT_EQ(FindKernel(DType::kFloat8E5M2, kSum), nullptr);
  EXPECT_EQ(FindKernel(DType{21}, kSum), nullptr);
  EXPECT_EQ(FindKernel(DType::kInt8, ReduceOp{8}), nullptr);
}

TEST_P(KernelsTest, EveryHalfWidensExactly) {
  std::vector<uint16_t> halves(1 << 16);
  for (size_t i = 0; i < halves.size(); ++i) halves[i] = i;
  for (const HalfFormat& format : {kFloat16, kBFloat16}) {
    std::vector<float> floats(halves.size());
    FindKernel(format.dtype, kSum)
        ->widen(reinterpret_cast<const std::byte*>(halves.data()),
                reinterpret_cast<std::byte*>(floats.data()), 1 << 16);
    for (const uint16_t half : halves) {
      ASSERT_EQ(std::bit_cast<uint32_t>(Canonical(floats[half])),
                std::bit_cast<uint32_t>(format.Decode(half)))
          << NameOf(format.dtype) << " " << half;
    }
  }
}

// Rounding is monotonic, so it is right everywhere if it is right at and beside
// each half and each midpoint. Those all have twelve low zero bits.
TEST_P(KernelsTest, FloatsRoundToTheNearestEvenHalf) {
  static const std::vector<uint32_t> floats = [] {
    std::vector<uint32_t> bits;
    for (uint32_t high = 0; high < 1 << 20; ++high) {
      bits.insert(bits.end(), {(high << 12) - 1, high << 12, (high << 12) + 1});
    }
    return bits;
  }();
  for (const HalfFormat& format : {kFloat16, kBFloat16}) {
    std::vector<uint16_t> halves(floats.size());
    FindKernel(format.dtype, kSum)
        ->finish(reinterpret_cast<const std::byte*>(floats.data()),
                 reinterpret_cast<std::byte*>(halves.data()),
                 static_cast<int64_t>(floats.size()), kReplicas);
    for (size_t i = 0; i < floats.size(); ++i) {
      ASSERT_EQ(halves[i], format.Encode(std::bit_cast<float>(floats[i])))
          << NameOf(format.dtype) << " of bits " << floats[i];
    }
  }
}

}  // namespace
}  // namespace muster::collectives
