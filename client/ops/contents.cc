#include "client/ops/contents.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/ops/xxh3_avx2.h"
#include "collectives/base/status_macros.h"
#include "collectives/tensor/strided_copy.h"

namespace muster::client {
namespace {

using Piece = absl::Span<const std::byte>;

// Gives `visit` the bytes in row-major order, in pieces of whole elements,
// until it returns false.
absl::Status ReadInPieces(const TensorView& tensor,
                          absl::FunctionRef<bool(Piece)> visit) {
  constexpr int64_t kPieceBytes = int64_t{64} << 10;
  MUSTER_RETURN_IF_ERROR(tensor.status());
  if (tensor.gpu()) {
    MUSTER_ASSIGN_OR_RETURN(const Tensor copy, Tensor::CopyOf(tensor));
    return ReadInPieces(copy, visit);
  }
  const int64_t size = tensor.num_bytes();
  if (tensor.contiguous()) {
    if (size > 0) visit({tensor.data(), static_cast<size_t>(size)});
    return absl::OkStatus();
  }
  std::vector<std::byte> packed;
  for (int64_t offset = 0; offset < size; offset += kPieceBytes) {
    packed.resize(std::min(kPieceBytes, size - offset));
    collectives::Pack(tensor, offset, absl::MakeSpan(packed));
    if (!visit(packed)) break;
  }
  return absl::OkStatus();
}

// The layout of a float, or of each part of a complex number.
struct FloatFormat {
  // A word that holds these bits of each of its floats.
  uint64_t InEach(uint64_t bits) const {
    for (int shift = 8 * bytes; shift < 64; shift *= 2) bits |= bits << shift;
    return bits;
  }
  uint64_t sign() const { return uint64_t{1} << (8 * bytes - 1); }
  uint64_t exponent_one() const { return uint64_t{1} << mantissa_bits; }
  uint64_t exponent() const { return sign() - exponent_one(); }

  int bytes = 0;
  int mantissa_bits = 0;
};

std::optional<FloatFormat> FloatFormatOf(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return FloatFormat{2, 10};
    case DType::kBFloat16:
      return FloatFormat{2, 7};
    case DType::kFloat32:
    case DType::kComplex64:
      return FloatFormat{4, 23};
    case DType::kFloat64:
    case DType::kComplex128:
      return FloatFormat{8, 52};
    default:
      return std::nullopt;
  }
}

// Passes over whole blocks of finite floats, and returns how many bytes they
// have. Only an exponent of all ones carries into the sign when one is added.
size_t SkipFinite(Piece piece, const FloatFormat& format) {
  constexpr size_t kBlockBytes = 512;
  const uint64_t exponents = format.InEach(format.exponent());
  const uint64_t ones = format.InEach(format.exponent_one());
  const uint64_t signs = format.InEach(format.sign());
  size_t skipped = 0;
  for (; skipped + kBlockBytes <= piece.size(); skipped += kBlockBytes) {
    uint64_t carries = 0;
    for (size_t at = 0; at < kBlockBytes; at += sizeof(uint64_t)) {
      uint64_t word = 0;
      std::memcpy(&word, piece.data() + skipped + at, sizeof(word));
      carries |= (word & exponents) + ones;
    }
    if ((carries & signs) != 0) break;
  }
  return skipped;
}

std::string FormatIndex(int64_t position, Shape shape) {
  for (auto length = shape.rbegin(); length != shape.rend(); ++length)
    *length = std::exchange(position, position / *length) % *length;
  return shape.empty() ? ""
                       : absl::StrCat(" at [", absl::StrJoin(shape, ","), "]");
}

}  // namespace

absl::StatusOr<uint64_t> DigestOf(const TensorView& tensor) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  MUSTER_RETURN_IF_ERROR(ReadInPieces(tensor, [&](Piece piece) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
      UpdateXxh3WithAvx2(&state, piece.data(), piece.size());
      return true;
    }
#endif
    return XXH3_64bits_update(&state, piece.data(), piece.size()) == XXH_OK;
  }));
  return XXH3_64bits_digest(&state);
}

absl::StatusOr<std::optional<std::string>> FindNonFinite(
    const TensorView& tensor) {
  const std::optional<FloatFormat> format = FloatFormatOf(tensor.dtype());
  std::optional<std::string> found;
  if (!format) return found;
  size_t offset = 0;
  MUSTER_RETURN_IF_ERROR(ReadInPieces(tensor, [&](Piece piece) {
    for (size_t at = SkipFinite(piece, *format); at < piece.size();
         at += format->bytes) {
      uint64_t bits = 0;
      std::memcpy(&bits, piece.data() + at, format->bytes);
      if ((bits & format->exponent()) != format->exponent()) continue;
      const bool is_nan = (bits & (format->exponent_one() - 1)) != 0;
      found = absl::StrCat(is_nan ? "a NaN" : "an infinity",
                           FormatIndex(static_cast<int64_t>(offset + at) /
                                           SizeOf(tensor.dtype()),
                                       tensor.shape()));
      return false;
    }
    offset += piece.size();
    return true;
  }));
  return found;
}

}  // namespace muster::client
