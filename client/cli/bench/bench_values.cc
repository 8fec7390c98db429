#include "client/cli/bench/bench_values.h"

#include <algorithm>
#include <bit>
#include <complex>
#include <cstring>
#include <random>

#include "collectives/kernels/kernels.h"

namespace muster::cli {
namespace {

constexpr int64_t kPeriod = 16381;

template <typename T>
void Store(T value, std::byte* element) {
  std::memcpy(element, &value, sizeof(value));
}

// `real` is a whole number, not zero, of at most 7 bits.
void Encode(DType dtype, int real, int imaginary, std::byte* element) {
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(real));
  switch (dtype) {
    case DType::kBool:
      return Store(real % 2 == 0, element);
    case DType::kFloat16:
      // The exponent's bias goes from 127 to 15.
      return Store<uint16_t>(
          (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112 << 23)) >> 13,
          element);
    case DType::kBFloat16:
      return Store<uint16_t>(bits >> 16, element);
    case DType::kFloat32:
      return Store(bits, element);
    case DType::kFloat64:
      return Store<double>(real, element);
    case DType::kComplex64:
      return Store(std::complex<float>(real, imaginary), element);
    case DType::kComplex128:
      return Store(std::complex<double>(real, imaginary), element);
    default:
      const int64_t wide = real;  // Elements are little-endian.
      std::memcpy(element, &wide, SizeOf(dtype));
  }
}

std::vector<std::byte> DrawPeriod(DType dtype, ReduceOp op, int rank) {
  std::vector<std::byte> period(kPeriod * SizeOf(dtype));
  std::mt19937 random(rank);
  const auto draw = [&random] { return 1 + static_cast<int>(random() % 127); };
  for (int64_t i = 0; i < kPeriod; ++i) {
    std::byte* element = &period[i * SizeOf(dtype)];
    const int real = draw();
    if (op == ReduceOp::kProd && rank > 0 && dtype != DType::kBool) {
      // Larger factors would overflow, and complex ones could leave zeros whose
      // sign depends on the order.
      Encode(dtype, real % 2 == 0 ? 1 : -1, 0, element);
    } else {
      Encode(dtype, real, draw(), element);
    }
  }
  return period;
}

}  // namespace

BenchValues::BenchValues(DType dtype, std::vector<std::byte> period)
    : dtype_(dtype), bytes_(std::move(period)) {
  const size_t size = bytes_.size();
  bytes_.resize(2 * size);
  std::copy_n(bytes_.data(), size, bytes_.data() + size);
}

BenchValues BenchValues::OfRank(DType dtype, ReduceOp op, int rank) {
  return {dtype, DrawPeriod(dtype, op, rank)};
}

BenchValues BenchValues::Reduced(DType dtype, ReduceOp op, int size) {
  const collectives::Kernel& kernel = *collectives::FindKernel(dtype, op);
  const auto widened = [&](int rank) {
    std::vector<std::byte> inputs = DrawPeriod(dtype, op, rank);
    if (kernel.widen == nullptr) return inputs;
    std::vector<std::byte> wide(kPeriod * SizeOf(kernel.accumulator));
    kernel.widen(inputs.data(), wide.data(), kPeriod);
    return wide;
  };
  std::vector<std::byte> total = widened(0);
  for (int rank = 1; rank < size; ++rank) {
    kernel.combine(total.data(), widened(rank).data(), total.data(), nullptr,
                   kPeriod);
  }
  if (kernel.finish == nullptr) return {kernel.output, std::move(total)};
  std::vector<std::byte> outputs(kPeriod * SizeOf(kernel.output));
  kernel.finish(total.data(), outputs.data(), kPeriod, size);
  return {kernel.output, std::move(outputs)};
}

const std::byte* BenchValues::PeriodOf(int round) const {
  return &bytes_[round * int64_t{101} % kPeriod * SizeOf(dtype_)];
}

void BenchValues::Fill(const Tensor& tensor, int round) const {
  const int64_t step = kPeriod * SizeOf(dtype_);
  for (int64_t at = 0; at < tensor.num_bytes(); at += step) {
    std::memcpy(tensor.mutable_data() + at, PeriodOf(round),
                std::min(step, tensor.num_bytes() - at));
  }
}

std::optional<int64_t> BenchValues::FindWrong(const TensorView& tensor,
                                              int round) const {
  const int64_t step = kPeriod * SizeOf(dtype_);
  for (int64_t at = 0; at < tensor.num_bytes(); at += step) {
    const std::byte* actual = tensor.data() + at;
    const int64_t size = std::min(step, tensor.num_bytes() - at);
    if (std::memcmp(actual, PeriodOf(round), size) != 0) {
      return (std::mismatch(actual, actual + size, PeriodOf(round)).first -
              tensor.data()) /
             SizeOf(dtype_);
    }
  }
  return std::nullopt;
}

}  // namespace muster::cli
