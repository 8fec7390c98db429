#include "muster/tensor.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "collectives/base/limits.h"
#include "collectives/tensor/shape.h"
#include "collectives/tensor/strided_copy.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "muster/dtype.h"

namespace muster::collectives {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Bytes = std::vector<std::byte>;

constexpr int64_t kMax = std::numeric_limits<int64_t>::max();
constexpr int64_t kMin = std::numeric_limits<int64_t>::min();

std::vector<int32_t> Iota(size_t count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

std::vector<int32_t> ValuesOf(const TensorView& view) {
  const Tensor copy = Tensor::CopyOf(view).value();
  return {copy.values<int32_t>().begin(), copy.values<int32_t>().end()};
}

TEST(ShapeTest, CountsBytesUpToTheLimit) {
  EXPECT_EQ(CheckedBytes({DType::kComplex128, {}}).value(), 16);
  EXPECT_EQ(CheckedBytes({DType::kInt16, {3, 0, 5}}).value(), 0);
  EXPECT_EQ(CheckedBytes({DType::kBool, {kMaxCallBytes}}).value(),
            kMaxCallBytes);
  EXPECT_EQ(BytesOf({DType::kFloat64, {1 << 20, 1 << 20}}), int64_t{8} << 40);
  EXPECT_EQ(ToString({DType::kFloat32, {4, 16}}), "float32[4,16]");
  EXPECT_EQ(ToString({DType::kBool, {}}), "bool[]");
}

TEST(TensorTest, SlicesAndTransposesShareMemory) {
  std::vector<int32_t> values = Iota(6);
  const Tensor matrix(values.data(), {2, 3});
  EXPECT_THAT(matrix.strides(), ElementsAre(12, 4));
  EXPECT_EQ(matrix.num_bytes(), 24);
  EXPECT_THAT(ValuesOf(matrix.Transpose()), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(ValuesOf(matrix.Slice(-1, 1, 3)), ElementsAre(1, 2, 4, 5));
  EXPECT_THAT(ValuesOf(matrix.Slice(0, 2, 2)), ElementsAre());
  EXPECT_THAT(ValuesOf(TensorView(&values[4], Shape{})), ElementsAre(4));

  EXPECT_FALSE(matrix.Transpose().contiguous());
  EXPECT_FALSE(matrix.Slice(1, 0, 1).contiguous());
  EXPECT_TRUE(matrix.Transpose().Transpose(-1, -2).contiguous());
  EXPECT_TRUE(matrix.Slice(0, 1, 2).Transpose().contiguous());
  EXPECT_TRUE(TensorView(values.data(), {1, 6}, {kMin, 4}).contiguous());

  matrix.Slice(0, 1, 2).mutable_values<int32_t>()[1] = 40;
  EXPECT_EQ(values[4], 40);
}

TEST(TensorTest, DerivedViewsHoldTheOwner) {
  auto owner = std::make_shared<std::vector<int32_t>>(Iota(6));
  const std::weak_ptr<void> watch = owner;
  TensorView view(owner->data(), DType::kInt32, {2, 3}, {}, owner);
  owner.reset();
  view = view.Slice(1, 0, 2).Transpose();
  EXPECT_FALSE(watch.expired());
  view = TensorView();
  EXPECT_TRUE(watch.expired());
}

TEST(TensorTest, ViewsThatMakeNoSenseSayWhy) {
  constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
  constexpr auto kExhausted = absl::StatusCode::kResourceExhausted;
  const std::vector<int32_t> values = Iota(6);
  const int32_t* data = values.data();
  const TensorView matrix(data, {2, 3});
  const struct {
    TensorView view;
    absl::StatusCode code;
    const char* text;
  } cases[] = {
      {{data, {kMax, kMax, -1}}, kInvalid, "negative dimension"},
      {{data, DType{0}, {2}}, kInvalid, "Unknown dtype 0"},
      {{nullptr, DType::kInt8, {2}}, kInvalid, "null data pointer"},
      {{data, {2, 3}, {4}}, kInvalid, "one per dimension"},
      {{data, {3}, {kMax}}, kInvalid, "address space"},
      {{data, {2}, {kMin}}, kInvalid, "address space"},
      {{data, {2}, {kMin / 2}}, kInvalid, "address space"},
      {{data, {2, 2}, {kMax / 2, kMax / 2}}, kInvalid, "address space"},
      {{data, Shape(kMaxDimensions + 1, 1)}, kExhausted, "65 dimensions"},
      {{data, {kMaxCallBytes / 4 + 1}}, kExhausted, "limit"},
      {{data, {0, int64_t{1} << 32, int64_t{1} << 32}}, kExhausted, "limit"},
      {matrix.Slice(2, 0, 1), kInvalid, "Axis 2"},
      {matrix.Slice(0, 1, 3), kInvalid, "[1, 3)"},
      {matrix.Slice(0, -1, 1), kInvalid, "[-1, 1)"},
      {matrix.Slice(0, 1, 0), kInvalid, "[1, 0)"},
      {matrix.Transpose(0, -3), kInvalid, "Axis -3"},
      {matrix.Slice(7, 0, 0).Transpose().Slice(0, 0, 0), kInvalid, "Axis 7"},
  };
  for (const auto& [view, code, text] : cases) {
    SCOPED_TRACE(text);
    EXPECT_EQ(view.status().code(), code);
    EXPECT_THAT(std::string(view.status().message()), HasSubstr(text));
    EXPECT_EQ(view.num_elements(), 0);
    EXPECT_EQ(Tensor::CopyOf(view).status(), view.status());
  }
  EXPECT_TRUE(TensorView(nullptr, DType::kInt8, {3, 0}).status().ok());
}

TEST(TensorDeathTest, ValuesInsistOnTypeAndLayout) {
  const std::vector<int32_t> values = Iota(6);
  const TensorView matrix(values.data(), {2, 3});
  EXPECT_DEATH(matrix.values<float>(), "as float32.*int32");
  EXPECT_DEATH(matrix.Transpose().values<int32_t>(), "not contiguous");
  const TensorView halves(values.data(), DType::kBFloat16, {12});
  EXPECT_EQ(halves.values<uint16_t>().size(), 12);
  bool flags[3] = {false, true, false};
  EXPECT_EQ(Tensor(flags, {3}).mutable_values<bool>().data(), flags);
  EXPECT_EQ(TensorView(flags, {3}).values<bool>().size(), 3);
}

TEST(TensorTest, EmptyIsAlignedAndWritable) {
  for (const int64_t size : {0, 1, 63, 4097, (5 << 20) + 1}) {
    const Tensor tensor = Tensor::Empty({size}, DType::kUInt8).value();
    EXPECT_EQ(reinterpret_cast<uintptr_t>(tensor.data()) % 64, 0);
    ASSERT_EQ(tensor.num_bytes(), size);
    std::memset(tensor.mutable_data(), 1, size);
  }
  EXPECT_TRUE(
      absl::IsInvalidArgument(Tensor::Empty({-1}, DType::kInt8).status()));
}

void ExpectReuseOfLargeBlocks() {
  constexpr int64_t kLarge = 40 << 20;
  // A fresh block has zeros, or whatever a sanitizer fills it with.
  const auto marked = [](int64_t size) {
    const Tensor tensor = Tensor::Empty({size}, DType::kUInt8).value();
    const absl::Span<uint8_t> bytes = tensor.mutable_values<uint8_t>();
    bytes.back() = 1;
    return std::pair(tensor, std::exchange(bytes[kLarge / 2], 77) == 77);
  };
  marked(kLarge);
  {
    const auto [first, reused] = marked(kLarge - 100);
    EXPECT_TRUE(reused);
    EXPECT_FALSE(marked(kLarge).second);
  }
  EXPECT_FALSE(marked(2 * kLarge).second);
  EXPECT_FALSE(marked(kLarge).second);
}

// In a new process, as malloc itself reuses a heap that other tests have grown.
TEST(TensorTest, ALargeBlockIsUsedAgainOnlyOnceItIsDroppedAndIfItFits) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT((ExpectReuseOfLargeBlocks(), _exit(HasFailure() ? 1 : 0)),
              testing::ExitedWithCode(0), "");
}

TEST(TensorTest, EmptyReportsRefusedMemory) {
  // A kernel that overcommits refuses only once the addresses run out.
  std::vector<absl::StatusOr<Tensor>> held;
  do {
    held.push_back(Tensor::Empty({kMaxCallBytes}, DType::kUInt8));
  } while (held.back().ok());
  EXPECT_TRUE(absl::IsResourceExhausted(held.back().status()));
}

class StridedCopyTest : public testing::Test {
 protected:
  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }

  Bytes RandomBytes(int64_t count) {
    Bytes bytes(count);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random_());
    return bytes;
  }

  // A view of fresh `memory` whose axes are permuted, padded and reversed at
  // random. With `repeats`, some strides are instead small enough to overlap.
  Tensor RandomView(const Shape& shape, bool repeats, Bytes& memory) {
    constexpr DType kOfEachSize[] = {DType::kInt8, DType::kFloat16,
                                     DType::kInt32, DType::kFloat64,
                                     DType::kComplex128};
    const DType dtype = kOfEachSize[Between(0, 4)];
    std::vector<int32_t> order = Iota(shape.size());
    std::reverse(order.begin(), order.end());
    if (Between(0, 1) == 0) std::shuffle(order.begin(), order.end(), random_);
    Strides strides = shape;
    int64_t span = SizeOf(dtype);
    int64_t first = 0;
    for (const int32_t axis : order) {
      int64_t step = span + (Between(0, 2) == 0 ? Between(1, 9) : 0);
      if (repeats && Between(0, 2) == 0) step = Between(0, 2);
      const bool reversed = Between(0, 3) == 0;
      strides[axis] = reversed ? -step : step;
      if (reversed) first += step * (shape[axis] - 1);
      span += step * (shape[axis] - 1);
    }
    memory = RandomBytes(span);
    return {memory.data() + first, dtype, shape, strides};
  }

  // Where the packed byte at `offset` lies, relative to the first element.
  static int64_t Locate(const TensorView& view, int64_t offset) {
    int64_t location = offset % SizeOf(view.dtype());
    int64_t element = offset / SizeOf(view.dtype());
    for (size_t i = view.shape().size(); i-- > 0;) {
      location += element % view.shape()[i] * view.strides()[i];
      element /= view.shape()[i];
    }
    return location;
  }

  void CheckRandomView(const Shape& shape) {
    const bool repeats = Between(0, 4) == 0;
    Bytes memory;
    const Tensor view = RandomView(shape, repeats, memory);
    const bool whole = Between(0, 2) == 0;
    const int64_t begin = whole ? 0 : Between(0, view.num_bytes());
    const int64_t end =
        Between(whole ? view.num_bytes() : begin, view.num_bytes());
    SCOPED_TRACE(absl::StrCat(ToString(view.dtype(), shape), " strides ",
                              absl::StrJoin(view.strides(), ","), " bytes ",
                              begin, "-", end));

    // A guard byte lies on either side of the packed range.
    Bytes packed = RandomBytes(end - begin + 2);
    const auto range = absl::MakeSpan(packed).subspan(1, end - begin);
    Bytes expected = packed;
    for (int64_t i = begin; i < end; ++i) {
      expected[1 + i - begin] = view.data()[Locate(view, i)];
    }
    Pack(view, begin, range);
    ASSERT_TRUE(packed == expected);
    if (repeats) return;

    ASSERT_FALSE(MayOverlapItself(view));
    const Bytes fresh = RandomBytes(end - begin);
    expected = memory;
    for (int64_t i = begin; i < end; ++i) {
      expected[view.data() - memory.data() + Locate(view, i)] =
          fresh[i - begin];
    }
    Unpack(fresh, begin, view);
    ASSERT_TRUE(memory == expected);
  }

 private:
  std::mt19937_64 random_{1};
};

TEST_F(StridedCopyTest, SmallViewsMatchAByteByByteCopy) {
  for (int trial = 0; trial < 4000 && !HasFailure(); ++trial) {
    Shape shape(Between(0, 5));
    for (int64_t& size : shape) size = Between(1, 5);
    CheckRandomView(shape);
  }
}

TEST_F(StridedCopyTest, ViewsOfSeveralTilesMatchAByteByByteCopy) {
  for (int trial = 0; trial < 40 && !HasFailure(); ++trial) {
    CheckRandomView({Between(100, 200), Between(100, 200)});
    CheckRandomView({Between(8, 40), Between(8, 40), Between(2, 12)});
    CheckRandomView({Between(300, 900), Between(2, 7)});
    CheckRandomView({Between(2, 7), Between(300, 900)});
  }
}

TEST_F(StridedCopyTest, CopiesRunsOfEveryLength) {
  for (int64_t run = 0; run <= 70; ++run) {
    for (int64_t count = 0; count <= 9; ++count) {
      const int64_t from_stride = run + Between(0, 2);
      const int64_t to_stride = run + Between(0, 2);
      const Bytes from = RandomBytes(from_stride * count);
      Bytes to = RandomBytes(to_stride * count + 1);
      Bytes expected = to;
      for (int64_t i = 0; i < count; ++i) {
        std::copy_n(from.begin() + i * from_stride, run,
                    expected.begin() + i * to_stride);
      }
      CopyRuns(from.data(), from_stride, to.data(), to_stride, run, count);
      ASSERT_TRUE(to == expected) << count << " runs of " << run;
    }
  }
}

TEST_F(StridedCopyTest, OffsetsPassFourGibibytes) {
  // Only the few pages that are touched take memory.
  constexpr int64_t kRow = int64_t{3} << 30;
  void* memory = mmap(nullptr, 2 * kRow, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  const Tensor view = Tensor(memory, DType::kUInt8, {2, kRow}).Transpose();
  const Bytes written = RandomBytes(101);
  const int64_t offset = 2 * kRow - 101;
  Unpack(written, offset, view);
  for (int64_t i = 0; i < 101; ++i) {
    EXPECT_EQ(view.data()[Locate(view, offset + i)], written[i]);
  }
  Bytes read(101);
  Pack(view, offset, absl::MakeSpan(read));
  EXPECT_TRUE(read == written);
  munmap(memory, 2 * kRow);
}

TEST(OverlapTest, ComparesTheBytesThatViewsSpan) {
  const std::vector<int32_t> values = Iota(12);
  const TensorView all = values;
  const TensorView reversed(&values[5], {6}, {-4});
  const auto [begin, end] = AddressRange(all);
  EXPECT_EQ(begin, reinterpret_cast<uintptr_t>(all.data()));
  EXPECT_EQ(end - begin, all.num_bytes());
  EXPECT_EQ(AddressRange(all.Slice(0, 0, 6)).second,
            AddressRange(all.Slice(0, 6, 12)).first);
  EXPECT_EQ(AddressRange(reversed), AddressRange(all.Slice(0, 0, 6)));

  EXPECT_TRUE(MayOverlapItself({values.data(), {2, 3}, {0, 4}}));
  EXPECT_TRUE(MayOverlapItself({values.data(), {2, 3}, {8, 4}}));
  EXPECT_TRUE(MayOverlapItself({values.data(), {3}, {3}}));
  EXPECT_FALSE(MayOverlapItself({values.data(), {1, 3}, {0, 8}}));
  EXPECT_FALSE(MayOverlapItself({values.data(), {2, 3}, {20, 8}}));
}

}  // namespace
}  // namespace muster::collectives
