#include "tests/support/canvas.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/support/sum.h"

namespace muster::test {
namespace {

constexpr char kMark = 0x5a;

Shape ShapeOf(const Array& array) {
  return {array.shape.begin(), array.shape.end()};
}

std::string Describe(const TensorView& view) {
  return absl::StrCat(NameOf(view.dtype()), "[",
                      absl::StrJoin(view.shape(), ","), "]");
}

testing::AssertionResult SameBytes(const std::byte* actual,
                                   const std::string& expected) {
  const auto* bytes = reinterpret_cast<const char*>(actual);
  if (std::equal(expected.begin(), expected.end(), bytes)) {
    return testing::AssertionSuccess();
  }
  const auto [wanted, found] =
      std::mismatch(expected.begin(), expected.end(), bytes);
  return testing::AssertionFailure()
         << "byte " << found - bytes << " of " << expected.size() << " is "
         << (*found & 0xff) << ", not " << (*wanted & 0xff);
}

}  // namespace

TensorView ViewOf(const Array& array) {
  return {array.bytes.data(), array.dtype, ShapeOf(array)};
}

std::vector<TensorView> ViewsOf(const std::vector<Array>& arrays) {
  std::vector<TensorView> views(arrays.size());
  std::transform(arrays.begin(), arrays.end(), views.begin(), ViewOf);
  return views;
}

testing::AssertionResult Equals(const TensorView& actual,
                                const Array& expected) {
  if (actual.dtype() != expected.dtype || actual.shape() != ShapeOf(expected) ||
      !actual.contiguous()) {
    return testing::AssertionFailure()
           << Describe(actual) << " is not a contiguous "
           << Describe(ViewOf(expected));
  }
  const TensorView on_host =
      actual.gpu() ? Tensor::CopyOf(actual).value() : actual;
  return SameBytes(on_host.data(), expected.bytes)
         << " in " << Describe(actual);
}

Array ArrayOf(const TensorView& view) {
  const Tensor copy = Tensor::CopyOf(view).value();
  const auto* bytes = reinterpret_cast<const char*>(copy.data());
  return {view.dtype(),
          {view.shape().begin(), view.shape().end()},
          {bytes, bytes + view.num_bytes()}};
}

testing::AssertionResult AddsUpTo(const IndexedSlices& actual,
                                  const Array& expected) {
  Shape shape = ShapeOf(expected);
  shape[0] = actual.indices.num_elements();
  if (actual.dense_shape != ShapeOf(expected) ||
      actual.indices.dtype() != DType::kInt64 ||
      actual.indices.shape() != Shape{shape[0]} ||
      actual.values.shape() != shape) {
    return testing::AssertionFailure()
           << Describe(actual.values) << " at " << Describe(actual.indices)
           << " of [" << absl::StrJoin(actual.dense_shape, ",")
           << "] are no rows of " << Describe(ViewOf(expected));
  }
  const Array dense = Densify(ArrayOf(actual.values), ArrayOf(actual.indices),
                              expected.shape[0]);
  return Equals(ViewOf(dense), expected);
}

std::vector<Tensor> Share(Group& group, const std::vector<Array>& arrays) {
  int64_t bytes = 0;
  for (const Array& array : arrays) bytes += std::ssize(array.bytes);
  const auto buffer =
      std::make_shared<Tensor>(group.Empty({bytes}, DType::kUInt8).value());
  std::vector<Tensor> tensors;
  std::byte* next = buffer->mutable_data();
  for (const Array& array : arrays) {
    tensors.emplace_back(next, array.dtype, ViewOf(array).shape(), Strides(),
                         buffer);
    std::memcpy(next, array.bytes.data(), array.bytes.size());
    next += array.bytes.size();
  }
  return tensors;
}

std::vector<Tensor> ShareBlank(Group& group, std::vector<Array> arrays) {
  for (Array& array : arrays) {
    for (char& byte : array.bytes) byte = static_cast<char>(~byte);
  }
  return Share(group, arrays);
}

Canvas::Canvas(Group& group, const Array& like, std::mt19937_64& random)
    : strides_(like.shape.size()) {
  const bool strided = random() % 3 == 0;
  std::vector<int> innermost_first(like.shape.size());
  std::iota(innermost_first.rbegin(), innermost_first.rend(), 0);
  if (strided)
    std::shuffle(innermost_first.begin(), innermost_first.end(), random);

  const int64_t width = WidthOf(like.dtype);
  const auto margin = static_cast<int64_t>(random() % 3) * width;
  origin_ = margin;
  int64_t extent = width;
  for (const int axis : innermost_first) {
    const int64_t length = std::max<int64_t>(like.shape[axis], 1);
    strides_[axis] = extent + (strided && random() % 3 == 0 ? width : 0);
    extent = strides_[axis] * length;
    if (strided && random() % 4 == 0) {
      origin_ += strides_[axis] * (length - 1);
      strides_[axis] = -strides_[axis];
    }
  }
  buffer_ =
      Allocate(group, random() % 2 == 0 ? Memory::kPlain : Memory::kShared,
               {extent + 2 * margin}, DType::kUInt8);
  Fill(buffer_, [](const Tensor& bytes) {
    std::memset(bytes.mutable_data(), kMark, bytes.num_bytes());
  });
  tensor_ = Tensor(buffer_.mutable_data() + origin_, like.dtype, ShapeOf(like),
                   strides_)
                .On(buffer_.gpu());
}

void Canvas::Write(const Array& array) {
  Fill(buffer_, [&](const Tensor& bytes) {
    std::memset(bytes.mutable_data(), kMark, bytes.num_bytes());
    Paint(array, bytes.mutable_data());
  });
}

testing::AssertionResult Canvas::Holds(const Array& array) const {
  std::string expected(buffer_.num_bytes(), kMark);
  Paint(array, reinterpret_cast<std::byte*>(expected.data()));
  return SameBytes(OnHost(buffer_).data(), expected)
         << " round " << Describe(tensor_) << " at " << origin_
         << " with strides " << absl::StrJoin(strides_, ",");
}

void Canvas::Paint(const Array& array, std::byte* buffer) const {
  const int64_t width = WidthOf(array.dtype);
  const int64_t* shape = array.shape.data();
  const int64_t* strides = strides_.data();
  const auto dimensions = std::ssize(array.shape);
  const int64_t count = std::ssize(array.bytes) / width;
  for (int64_t i = 0; i < count; ++i) {
    int64_t offset = origin_;
    for (int64_t axis = dimensions - 1, rest = i; axis >= 0; --axis) {
      offset += rest % shape[axis] * strides[axis];
      rest /= shape[axis];
    }
    std::memcpy(buffer + offset, array.bytes.data() + i * width, width);
  }
}

}  // namespace muster::test
