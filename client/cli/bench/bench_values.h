// The values that `muster bench` sends, and those that it must get back.
//
// They differ by rank, element and round. They repeat with a prime period,
// which no segment's size shares, so that filling and checking are only copies
// and comparisons. They are small whole numbers, whose reduction is exact in
// any order.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "muster/dtype.h"
#include "muster/tensor.h"

namespace muster::cli {

class BenchValues {
 public:
  // What `rank` contributes. `op` must apply to `dtype`.
  static BenchValues OfRank(DType dtype, ReduceOp op, int rank);
  // The reduction of what ranks 0 to `size` - 1 contribute.
  static BenchValues Reduced(DType dtype, ReduceOp op, int size);

  DType dtype() const { return dtype_; }

  // Both take contiguous tensors of dtype().
  void Fill(const Tensor& tensor, int round) const;
  // The first element that is not as Fill would have left it.
  std::optional<int64_t> FindWrong(const TensorView& tensor, int round) const;

 private:
  BenchValues(DType dtype, std::vector<std::byte> period);

  // One whole period, as it starts in `round`.
  const std::byte* PeriodOf(int round) const;

  DType dtype_;
  // Two periods, so that one may start anywhere in the first.
  std::vector<std::byte> bytes_;
};

}  // namespace muster::cli
