#include "collectives/kernels/identity.h"

#include <array>
#include <cstring>
#include <utility>

namespace muster::collectives {
namespace {

// As bits. Of a complex number, those of its real part.
struct Landmarks {
  uint64_t one = 1;
  uint64_t greatest = ~uint64_t{0};
  uint64_t least = 0;
};

Landmarks LandmarksOf(DType dtype) {
  const uint64_t sign = uint64_t{1} << (8 * SizeOf(dtype) - 1) % 64;
  const auto of_float = [sign](uint64_t one, uint64_t infinity) {
    return Landmarks{one, infinity, sign | infinity};
  };
  switch (dtype) {
    case DType::kBool:
      return {.greatest = 1};
    case DType::kInt8:
    case DType::kInt16:
    case DType::kInt32:
    case DType::kInt64:
      return {.greatest = sign - 1, .least = sign};
    case DType::kFloat16:
      return of_float(0x3c00, 0x7c00);
    case DType::kBFloat16:
      return of_float(0x3f80, 0x7f80);
    case DType::kFloat32:
    case DType::kComplex64:
      return of_float(0x3f800000, 0x7f800000);
    case DType::kFloat64:
    case DType::kComplex128:
      return of_float(0x3ff0000000000000, 0x7ff0000000000000);
    default:
      return {};
  }
}

uint64_t IdentityBits(DType dtype, ReduceOp op) {
  switch (op) {
    case ReduceOp::kProd:
      return LandmarksOf(dtype).one;
    case ReduceOp::kMin:
      return LandmarksOf(dtype).greatest;
    case ReduceOp::kMax:
      return LandmarksOf(dtype).least;
    case ReduceOp::kAnd:
      return dtype == DType::kBool ? 1 : ~uint64_t{0};
    default:
      return 0;
  }
}

}  // namespace

Bytes Identities(DType dtype, ReduceOp op, int64_t count) {
  const std::array<uint64_t, 2> element = {IdentityBits(dtype, op), 0};
  const int64_t size = SizeOf(dtype);
  Buffer elements = Buffer::Allocate(count * size);
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(elements.data + i * size, element.data(), size);
  return std::move(elements).Seal();
}

}  // namespace muster::collectives
