// The vectorised reduction loops. Only kernels.cc includes this, once for each
// Highway target, which is why the include guard toggles.
//
// Each loop runs the same code on whole vectors and then on single lanes.

#if defined(MUSTER_COLLECTIVES_KERNELS_VECTOR_KERNELS_INL_H_) == \
    defined(HWY_TARGET_TOGGLE)
#ifdef MUSTER_COLLECTIVES_KERNELS_VECTOR_KERNELS_INL_H_
#undef MUSTER_COLLECTIVES_KERNELS_VECTOR_KERNELS_INL_H_
#else
#define MUSTER_COLLECTIVES_KERNELS_VECTOR_KERNELS_INL_H_
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace muster::collectives::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Highway may read and write a single lane as a plain number, which would have
// to be aligned. So those go through one that is.

template <class D>
HWY_INLINE hn::Vec<D> LoadAt(D d, const std::byte* values, int64_t index) {
  using T = hn::TFromD<D>;
  if constexpr (hn::MaxLanes(D()) == 1) {
    T lane;
    std::memcpy(&lane, values + index * sizeof(T), sizeof(T));
    return hn::LoadU(d, &lane);
  } else {
    return hn::LoadU(d, reinterpret_cast<const T*>(values) + index);
  }
}

template <class D>
HWY_INLINE void StoreAt(hn::Vec<D> v, D d, std::byte* values, int64_t index) {
  using T = hn::TFromD<D>;
  if constexpr (hn::MaxLanes(D()) == 1) {
    T lane;
    hn::StoreU(v, d, &lane);
    std::memcpy(values + index * sizeof(T), &lane, sizeof(T));
  } else {
    hn::StoreU(v, d, reinterpret_cast<T*>(values) + index);
  }
}

template <class D>
HWY_INLINE hn::Vec<D> QuietNaN(D d) {
  return hn::Set(d, std::numeric_limits<hn::TFromD<D>>::quiet_NaN());
}

// Which NaN an instruction yields depends on the processor, and on an operand
// order that the compiler is free to swap. Replacing it settles the bits.
template <class D>
HWY_INLINE hn::Vec<D> Canonical(D d, hn::Vec<D> v) {
  if constexpr (hwy::IsFloat<hn::TFromD<D>>()) {
    return hn::IfThenElse(hn::Eq(v, v), v, QuietNaN(d));
  } else {
    return v;
  }
}

// Operations, for Combine.

struct Sum {
  template <class D, class V>
  static HWY_INLINE V Apply(D d, V a, V b) {
    return Canonical(d, hn::Add(a, b));
  }
};

struct Product {
  template <class D, class V>
  static HWY_INLINE V Apply(D d, V a, V b) {
    return Canonical(d, hn::Mul(a, b));
  }
};

template <bool kLeast>
struct Extreme {
  template <class D, class V>
  static HWY_INLINE V Apply([[maybe_unused]] D d, V a, V b) {
    const V chosen = kLeast ? hn::Min(a, b) : hn::Max(a, b);
    if constexpr (hwy::IsFloat<hn::TFromD<D>>()) {
      // Processors differ on NaN and on ties. Equal operands differ at most in
      // the sign of a zero.
      const V tie = kLeast ? hn::Or(a, b) : hn::And(a, b);
      return hn::IfThenElse(hn::And(hn::Eq(a, a), hn::Eq(b, b)),
                            hn::IfThenElse(hn::Eq(a, b), tie, chosen),
                            QuietNaN(d));
    } else {
      return chosen;
    }
  }
};
using Minimum = Extreme<true>;
using Maximum = Extreme<false>;

struct BitAnd {
  template <class D, class V>
  static HWY_INLINE V Apply(D /*d*/, V a, V b) {
    return hn::And(a, b);
  }
};

struct BitOr {
  template <class D, class V>
  static HWY_INLINE V Apply(D /*d*/, V a, V b) {
    return hn::Or(a, b);
  }
};

struct BitXor {
  template <class D, class V>
  static HWY_INLINE V Apply(D /*d*/, V a, V b) {
    return hn::Xor(a, b);
  }
};

// A bitwise operation on bytes that are first brought to 0 or 1.
template <class Bitwise>
struct Logical {
  template <class D, class V>
  static HWY_INLINE V Apply(D d, V a, V b) {
    const V one = hn::Set(d, 1);
    return Bitwise::Apply(d, hn::Min(a, one), hn::Min(b, one));
  }
};

// Formats in memory, for Widen and Finish. `d` describes the accumulators, and
// the only NaN that Write meets is the canonical one.

template <typename T>
struct Unconverted {
  using Accumulator = T;

  template <class D>
  static HWY_INLINE void Write(hn::Vec<D> v, D d, std::byte* to, int64_t i) {
    StoreAt(v, d, to, i);
  }
};

// The upper half of a float32. Highway's own conversion truncates in 1.0.3.
struct BFloat16 {
  using Accumulator = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> Read(D d, const std::byte* from, int64_t i) {
    const auto bits = hn::PromoteTo(hn::RebindToUnsigned<D>(),
                                    LoadAt(hn::Rebind<uint16_t, D>(), from, i));
    return hn::BitCast(d, hn::ShiftLeft<16>(bits));
  }

  template <class D>
  static HWY_INLINE void Write(hn::Vec<D> v, D /*d*/, std::byte* to,
                               int64_t i) {
    const hn::RebindToUnsigned<D> du;
    const hn::Rebind<uint16_t, D> d16;
    const auto bits = hn::BitCast(du, v);
    // Just under half a unit, or exactly half if the kept part is odd, carries
    // into the kept part when it should round up, and on into the exponent.
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
    const auto rounded =
        hn::ShiftRight<16>(hn::Add(bits, hn::Add(odd, hn::Set(du, 0x7FFF))));
    StoreAt(hn::DemoteTo(d16, hn::BitCast(hn::RebindToSigned<D>(), rounded)),
            d16, to, i);
  }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)

// IEEE binary16, by the F16C instructions.
struct Float16 {
  using Accumulator = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> Read(D d, const std::byte* from, int64_t i) {
    return hn::PromoteTo(d, LoadAt(hn::Rebind<hwy::float16_t, D>(), from, i));
  }

  template <class D>
  static HWY_INLINE void Write(hn::Vec<D> v, D /*d*/, std::byte* to,
                               int64_t i) {
    const hn::Rebind<hwy::float16_t, D> d16;
    StoreAt(hn::DemoteTo(d16, v), d16, to, i);
  }
};

#else

// IEEE binary16, with the same bits as F16C. Highway's emulation promises
// neither infinities, NaN nor rounding.
struct Float16 {
  using Accumulator = float;

  // The mantissas differ by 13 bits, and the exponents' biases by 112.
  static constexpr int kShift = 13;
  static constexpr int32_t kRebias = 112 << 23;
  static constexpr int32_t kSign = 0x8000;
  static constexpr int32_t kLeastNormal = 0x0400;
  static constexpr int32_t kInfinity = 0x7C00;
  static constexpr int32_t kQuietNaN = 0x7E00;

  template <class D>
  static HWY_INLINE hn::Vec<D> Read(D d, const std::byte* from, int64_t i) {
    const hn::RebindToSigned<D> di;
    const auto bits =
        hn::PromoteTo(di, LoadAt(hn::Rebind<uint16_t, D>(), from, i));
    const auto sign = hn::And(bits, hn::Set(di, kSign));
    const auto magnitude = hn::Xor(bits, sign);
    const auto infinity = hn::Set(di, kInfinity);
    const auto quieted =
        hn::IfThenElse(hn::Gt(magnitude, infinity),
                       hn::Or(magnitude, hn::Set(di, kQuietNaN)), magnitude);
    // A second rebias takes the top exponent, 31, to float32's 255.
    const auto normal =
        hn::Add(hn::ShiftLeft<kShift>(quieted),
                hn::IfThenElse(hn::Lt(magnitude, infinity),
                               hn::Set(di, kRebias), hn::Set(di, 2 * kRebias)));
    const auto subnormal = hn::BitCast(
        di, hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-24F)));
    const auto wide = hn::IfThenElse(
        hn::Lt(magnitude, hn::Set(di, kLeastNormal)), subnormal, normal);
    return hn::BitCast(d, hn::Or(wide, hn::ShiftLeft<16>(sign)));
  }

  template <class D>
  static HWY_INLINE void Write(hn::Vec<D> v, D d, std::byte* to, int64_t i) {
    const hn::RebindToSigned<D> di;
    const hn::Rebind<uint16_t, D> d16;
    const auto sign =
        hn::And(hn::ShiftRight<16>(hn::BitCast(di, v)), hn::Set(di, kSign));
    // 65536 is the value that the bits of infinity would otherwise have.
    const auto magnitude = hn::Min(hn::BitCast(di, hn::Abs(v)),
                                   hn::BitCast(di, hn::Set(d, 65536.0F)));
    // Rounds as BFloat16 does.
    const auto odd = hn::And(hn::ShiftRight<kShift>(magnitude), hn::Set(di, 1));
    const auto normal = hn::ShiftRight<kShift>(
        hn::Add(magnitude, hn::Add(odd, hn::Set(di, 0xFFF - kRebias))));
    // The last place of 0.5 is 2^-24, so adding it rounds to a subnormal.
    const auto half = hn::Set(d, 0.5F);
    const auto subnormal =
        hn::Sub(hn::BitCast(di, hn::Add(hn::BitCast(d, magnitude), half)),
                hn::BitCast(di, half));
    const auto number = hn::IfThenElse(
        hn::Lt(magnitude, hn::Set(di, (kLeastNormal << kShift) + kRebias)),
        subnormal, normal);
    const auto bits =
        hn::IfThenElse(hn::RebindMask(di, hn::Eq(v, v)), hn::Or(number, sign),
                       hn::Set(di, kQuietNaN));
    StoreAt(hn::DemoteTo(d16, bits), d16, to, i);
  }
};

#endif

// The loops. An element is kParts lanes: two for a complex number.

template <class Op, class D>
HWY_INLINE void CombineLanes(D d, const std::byte* left, const std::byte* right,
                             std::byte* result, std::byte* mirror, int64_t i) {
  const auto v = Op::Apply(d, LoadAt(d, left, i), LoadAt(d, right, i));
  StoreAt(v, d, result, i);
  if (mirror != nullptr) StoreAt(v, d, mirror, i);
}

template <typename T, class Op, int kParts = 1>
void Combine(const std::byte* left, const std::byte* right, std::byte* result,
             std::byte* mirror, int64_t count) {
  const hn::ScalableTag<T> d;
  const hn::CappedTag<T, 1> d1;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  const int64_t end = count * kParts;
  int64_t i = 0;
  for (; i + lanes <= end; i += lanes)
    CombineLanes<Op>(d, left, right, result, mirror, i);
  for (; i < end; ++i) CombineLanes<Op>(d1, left, right, result, mirror, i);
}

template <class Format>
void Widen(const std::byte* inputs, std::byte* accumulators, int64_t count) {
  const hn::ScalableTag<float> d;
  const hn::CappedTag<float, 1> d1;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    StoreAt(Format::Read(d, inputs, i), d, accumulators, i);
  }
  for (; i < count; ++i) {
    StoreAt(Format::Read(d1, inputs, i), d1, accumulators, i);
  }
}

template <class Format, bool kMean, class D>
HWY_INLINE void FinishLanes(D d, const std::byte* accumulators,
                            std::byte* outputs, int64_t i,
                            [[maybe_unused]] hn::TFromD<D> divisor) {
  auto v = LoadAt(d, accumulators, i);
  if constexpr (kMean) v = hn::Div(v, hn::Set(d, divisor));
  Format::Write(Canonical(d, v), d, outputs, i);
}

template <class Format, bool kMean, int kParts = 1>
void Finish(const std::byte* accumulators, std::byte* outputs, int64_t count,
            int64_t replicas) {
  using T = typename Format::Accumulator;
  const hn::ScalableTag<T> d;
  const hn::CappedTag<T, 1> d1;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  const auto divisor = static_cast<T>(replicas);
  const int64_t end = count * kParts;
  int64_t i = 0;
  for (; i + lanes <= end; i += lanes) {
    FinishLanes<Format, kMean>(d, accumulators, outputs, i, divisor);
  }
  for (; i < end; ++i) {
    FinishLanes<Format, kMean>(d1, accumulators, outputs, i, divisor);
  }
}

}  // namespace muster::collectives::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // MUSTER_COLLECTIVES_KERNELS_VECTOR_KERNELS_INL_H_
