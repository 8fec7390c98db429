// Where the reference's arrays meet muster's tensors. Thread-compatible.

#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "muster/group.h"
#include "tests/support/reference.h"

namespace muster::test {

// `array` must outlive the view.
TensorView ViewOf(const Array& array);
std::vector<TensorView> ViewsOf(const std::vector<Array>& arrays);

// Whether a contiguous tensor has the dtype, shape and bits of `expected`.
testing::AssertionResult Equals(const TensorView& actual,
                                const Array& expected);

// A copy of the elements of `view`.
Array ArrayOf(const TensorView& view);

// Whether the rows of `actual`, with int64 indices, add up to `expected`.
testing::AssertionResult AddsUpTo(const IndexedSlices& actual,
                                  const Array& expected);

// Copies of `arrays`, one after another in a buffer from Group::Empty.
std::vector<Tensor> Share(Group& group, const std::vector<Array>& arrays);
// The same with every bit flipped, for results to replace.
std::vector<Tensor> ShareBlank(Group& group, std::vector<Array> arrays);

// A tensor at a random place in a larger buffer whose other bytes are marked.
// The buffer is plain or shared memory on the replica's device. The tensor is
// contiguous, or has gaps and axes that are swapped or reversed.
class Canvas {
 public:
  // Takes the dtype and shape of `like`, but not its values.
  Canvas(Group& group, const Array& like, std::mt19937_64& random);

  const Tensor& tensor() const { return tensor_; }

  void Write(const Array& array);
  // Whether the tensor holds `array`, and all other bytes still have the mark.
  testing::AssertionResult Holds(const Array& array) const;

 private:
  void Paint(const Array& array, std::byte* buffer) const;

  Tensor buffer_;
  Tensor tensor_;
  int64_t origin_ = 0;
  Strides strides_;
};

}  // namespace muster::test
