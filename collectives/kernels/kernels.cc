// Which loops make up the kernel of each dtype and reduction. Highway compiles
// this file once per instruction set, and picks one at run time.

#include "collectives/kernels/kernels.h"

#include <array>
#include <complex>
#include <type_traits>

#include "collectives/base/errors.h"
#include "collectives/kernels/scalar_kernels.h"

// These targets would add compile time and no speed. The bits below HWY_AVX3
// are its extensions, whose names depend on Highway's version.
#define HWY_DISABLED_TARGETS \
  ((HWY_AVX3 - 1) | HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/kernels/kernels.cc"
#include "hwy/foreach_target.h"
// These must follow foreach_target.h.
#include "collectives/kernels/vector_kernels-inl.h"
#include "hwy/highway.h"

namespace muster::collectives::HWY_NAMESPACE {
namespace {

using CombineFunction = decltype(Kernel::combine);

// The functions below return a null loop for a reduction that has no meaning.

constexpr CombineFunction CombineBools(ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum:
    case ReduceOp::kMax:
    case ReduceOp::kOr:
      return Combine<uint8_t, Logical<BitOr>>;
    case ReduceOp::kProd:
    case ReduceOp::kMin:
    case ReduceOp::kAnd:
      return Combine<uint8_t, Logical<BitAnd>>;
    case ReduceOp::kXor:
      return Combine<uint8_t, Logical<BitXor>>;
    default:
      return nullptr;
  }
}

template <typename T>
constexpr CombineFunction CombineIntegers(ReduceOp op) {
  // Unsigned arithmetic wraps, to the bits that two's complement calls for.
  using Unsigned = std::make_unsigned_t<T>;
  switch (op) {
    case ReduceOp::kSum:
      return Combine<Unsigned, Sum>;
    case ReduceOp::kProd:
      return scalar::MultiplyIntegers<Unsigned>;
    case ReduceOp::kMin:
      return Combine<T, Minimum>;
    case ReduceOp::kMax:
      return Combine<T, Maximum>;
    case ReduceOp::kAnd:
      return Combine<Unsigned, BitAnd>;
    case ReduceOp::kOr:
      return Combine<Unsigned, BitOr>;
    case ReduceOp::kXor:
      return Combine<Unsigned, BitXor>;
    default:
      return nullptr;
  }
}

template <typename T>
constexpr CombineFunction CombineFloats(ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum:
    case ReduceOp::kMean:
      return Combine<T, Sum>;
    case ReduceOp::kProd:
      return Combine<T, Product>;
    case ReduceOp::kMin:
      return Combine<T, Minimum>;
    case ReduceOp::kMax:
      return Combine<T, Maximum>;
    default:
      return nullptr;
  }
}

template <typename Part>
constexpr CombineFunction CombineComplex(ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum:
    case ReduceOp::kMean:
      return Combine<Part, Sum, 2>;
    case ReduceOp::kProd:
      return scalar::MultiplyComplex<Part>;
    default:
      return nullptr;
  }
}

template <typename T>
constexpr Kernel IntegralKernel(ReduceOp op) {
  constexpr DType kType = DTypeOf<T>();
  if (op == ReduceOp::kMean) {
    return {kType,
            DType::kFloat64,
            DType::kFloat64,
            scalar::WidenToDouble<T>,
            Combine<double, Sum>,
            Finish<Unconverted<double>, true>};
  }
  if constexpr (std::is_same_v<T, bool>) {
    return {kType, kType, kType, nullptr, CombineBools(op), nullptr};
  } else {
    return {kType, kType, kType, nullptr, CombineIntegers<T>(op), nullptr};
  }
}

template <class Format, DType kType>
constexpr Kernel HalfKernel(ReduceOp op) {
  return {kType,
          DType::kFloat32,
          kType,
          Widen<Format>,
          CombineFloats<float>(op),
          op == ReduceOp::kMean ? Finish<Format, true> : Finish<Format, false>};
}

template <typename T>
constexpr Kernel FloatKernel(ReduceOp op) {
  constexpr DType kType = DTypeOf<T>();
  Kernel kernel = {kType, kType, kType, nullptr, CombineFloats<T>(op), nullptr};
  if (op == ReduceOp::kMean) kernel.finish = Finish<Unconverted<T>, true>;
  return kernel;
}

template <typename T>
constexpr Kernel ComplexKernel(ReduceOp op) {
  constexpr DType kType = DTypeOf<std::complex<T>>();
  Kernel kernel = {kType,  kType, kType, nullptr, CombineComplex<T>(op),
                   nullptr};
  if (op == ReduceOp::kMean) kernel.finish = Finish<Unconverted<T>, true, 2>;
  return kernel;
}

constexpr size_t kDTypeLimit = static_cast<size_t>(DType::kComplex128) + 1;
constexpr size_t kOpLimit = static_cast<size_t>(ReduceOp::kXor) + 1;
using KernelTable = std::array<std::array<Kernel, kOpLimit>, kDTypeLimit>;

constexpr KernelTable MakeKernelTable() {
  KernelTable table = {};
  for (size_t i = 0; i < kOpLimit; ++i) {
    const auto op = static_cast<ReduceOp>(i);
    for (const Kernel& kernel :
         {IntegralKernel<bool>(op), IntegralKernel<int8_t>(op),
          IntegralKernel<int16_t>(op), IntegralKernel<int32_t>(op),
          IntegralKernel<int64_t>(op), IntegralKernel<uint8_t>(op),
          IntegralKernel<uint16_t>(op), IntegralKernel<uint32_t>(op),
          IntegralKernel<uint64_t>(op),
          HalfKernel<Float16, DType::kFloat16>(op),
          HalfKernel<BFloat16, DType::kBFloat16>(op), FloatKernel<float>(op),
          FloatKernel<double>(op), ComplexKernel<float>(op),
          ComplexKernel<double>(op)}) {
      table[static_cast<size_t>(kernel.input)][i] = kernel;
    }
  }
  return table;
}

constexpr KernelTable kKernels = MakeKernelTable();

const Kernel* LookUpKernel(DType dtype, ReduceOp op) {
  const auto row = static_cast<size_t>(dtype);
  const auto column = static_cast<size_t>(op);
  if (row >= kDTypeLimit || column >= kOpLimit) return nullptr;
  const Kernel& kernel = kKernels[row][column];
  return kernel.combine != nullptr ? &kernel : nullptr;
}

}  // namespace
}  // namespace muster::collectives::HWY_NAMESPACE

#if HWY_ONCE
namespace muster::collectives {

HWY_EXPORT(LookUpKernel);

const Kernel* FindKernel(DType dtype, ReduceOp op) {
  return HWY_DYNAMIC_DISPATCH(LookUpKernel)(dtype, op);
}

absl::Status CheckReduction(DType dtype, ReduceOp op) {
  if (FindKernel(dtype, op) != nullptr) return absl::OkStatus();
  if (IsFloat8(dtype)) {
    return Invalid(
        NameOf(dtype),
        " can only be moved; convert it to a wider float to reduce it");
  }
  return Invalid("the reduction \"", NameOf(op), "\" has no meaning for ",
                 NameOf(dtype));
}

}  // namespace muster::collectives
#endif  // HWY_ONCE
