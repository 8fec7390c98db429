// The doubles must catch what the other tests rely on them to catch.

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <vector>

#include "collectives/nccl/nccl_library.h"
#include "collectives/tensor/tensor_copy.h"
#include "tests/gpu/hardware.h"

namespace muster::test {
namespace {

using collectives::Nccl;
using collectives::NcclOp;

// Two ranks of a communicator, driven by hand.
class DoublesDeathTest : public testing::Test {
 protected:
  DoublesDeathTest() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  void StartConnecting() {
    for (int rank = 0; rank < 2; ++rank) {
      ends_.push_back({rank, cuda_.CreateStream(rank).value()});
      buffers_.push_back(cuda_.Allocate(rank, 1024).value());
    }
    EXPECT_OK(nccl_.Connect(cuda_, nccl_.CreateId().value(), 2,
                            absl::MakeSpan(ends_)));
  }

  void Connect() {
    StartConnecting();
    for (const Nccl::Endpoint& end : ends_) AwaitReady(end);
  }

  void AwaitReady(const Nccl::Endpoint& end) const {
    Eventually([&] { return nccl_.IsReady(end).value(); });
  }

  // One group of calls, from the start of the rank's buffer to offsets in it.
  void Launch(int rank, NcclOp::Kind kind, int64_t count,
              const std::vector<int64_t>& offsets = {512}) {
    std::vector<NcclOp> ops;
    ops.reserve(offsets.size());
    for (const int64_t offset : offsets)
      ops.push_back({kind, buffers_[rank], buffers_[rank] + offset, count});
    EXPECT_OK(nccl_.Launch(cuda_, {{&ends_[rank], ops}}));
    AwaitReady(ends_[rank]);
  }

  void AwaitIdle() const {
    Eventually([this] {
      return cuda_.IsIdle(ends_[0].gpu).value() &&
             cuda_.IsIdle(ends_[1].gpu).value();
    });
  }

  const collectives::Cuda& cuda_ = *collectives::LoadCuda().value();
  const Nccl& nccl_ = *collectives::LoadNccl().value();
  std::vector<Nccl::Endpoint> ends_;
  std::vector<collectives::Address> buffers_;
};

constexpr NcclOp::Kind kNcclSum = NcclOp::Kind::kAllReduce;
constexpr NcclOp::Kind kNcclGather = NcclOp::Kind::kAllGather;

TEST_F(DoublesDeathTest, HostCodeCannotReadAGpu) {
  const Tensor tensor = Tensor::Empty({1}, DType::kInt8, Gpu{0}).value();
  EXPECT_DEATH(
      std::exit(*reinterpret_cast<const volatile char*>(tensor.data()) * 0),
      "");
  EXPECT_DEATH(tensor.values<int8_t>(), "on a GPU");
}

TEST_F(DoublesDeathTest, UnequalCounts) {
  EXPECT_DEATH((Connect(), Launch(0, kNcclGather, 8), Launch(1, kNcclGather, 9),
                AwaitIdle()),
               "disagree on a count");
}

TEST_F(DoublesDeathTest, CrossedOrder) {
  EXPECT_DEATH((Connect(), Launch(0, kNcclSum, 8), Launch(0, kNcclGather, 8),
                Launch(1, kNcclGather, 8), Launch(1, kNcclSum, 8), AwaitIdle()),
               "launched different calls");
}

TEST_F(DoublesDeathTest, UseBeforeReadiness) {
  EXPECT_DEATH((StartConnecting(), Launch(0, kNcclSum, 8)),
               "before it was ready");
}

TEST_F(DoublesDeathTest, UseAfterAbort) {
  EXPECT_DEATH((Connect(), nccl_.Abort(ends_[0]), Launch(0, kNcclSum, 8)),
               "after its abort");
}

TEST_F(DoublesDeathTest, FreeBeforeAbort) {
  EXPECT_DEATH((Connect(), Launch(0, kNcclSum, 8), cuda_.Free(0, buffers_[0])),
               "would wait for an NCCL kernel");
}

TEST_F(DoublesDeathTest, OverlapsThatNcclDoesNotDefine) {
  EXPECT_DEATH((Connect(), Launch(0, kNcclSum, 8, {4})), "is not in place");
  EXPECT_DEATH((Connect(), Launch(1, kNcclGather, 8, {0})), "is not in place");
  EXPECT_DEATH((Connect(), Launch(0, kNcclSum, 8, {512, 516})),
               "a buffer of another call");
}

TEST_F(DoublesDeathTest, FreeWhileAnotherProcessHasItOpen) {
  const auto free_early = [this] {
    const collectives::Address base = cuda_.Allocate(0, 1024).value();
    const std::string handle = cuda_.ExportMemory(0, base).value();
    const pid_t child = fork();
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      cuda_.OpenMemory(0, handle).IgnoreError();
      raise(SIGSTOP);
    }
    waitpid(child, nullptr, WUNTRACED);
    cuda_.Free(0, base);
  };
  EXPECT_DEATH(free_early(), "freed while another process had it open");
}

// The input is written on a stream that the call does not name.
TEST(DoublesStrictness, ADaemonDiesOfMemoryThatIsNotReady) {
  Testbed testbed(WithGpus({1}));
  Groups groups = testbed.Connect();
  const Tensor values =
      Tensor::Empty({kMedium}, DType::kInt32, groups[0].gpu()).value();
  const Tensor input = groups[0].Empty({kMedium}, DType::kInt32).value();
  const Gate gate(0);
  gate.CopyBehind(values, input);

  EXPECT_EQ(groups[0].AllReduce(input, {.out = input}).status().code(),
            Code::kUnavailable);

  testbed.ExpectEnding(0, absl::StrCat("signal ", SIGABRT));
}

}  // namespace
}  // namespace muster::test
