// How tensors on a GPU reach the daemon: streams, events and staging.

#include <algorithm>
#include <deque>
#include <vector>

#include "collectives/tensor/tensor_copy.h"
#include "gmock/gmock.h"
#include "tests/gpu/hardware.h"
#include "tests/support/canvas.h"

namespace muster::test {
namespace {

// Too many elements to share a slot of the first staging memory.
constexpr int64_t kStaged = 50'000;

Array Ramp(int64_t count, int first, int step = 1) {
  Array array = {DType::kInt32, {count}};
  for (int64_t i = 0; i < count; ++i) array.AppendInteger(first + i * step);
  return array;
}

Tensor Upload(const Array& array, const Group& group) {
  return Tensor::CopyOf(ViewOf(array), group.gpu()).value();
}

// In the daemon's memory.
Tensor Share(const Array& array, Group& group) {
  Tensor tensor =
      group.Empty({array.shape.begin(), array.shape.end()}, array.dtype)
          .value();
  if (tensor.num_bytes() > 0) {
    EXPECT_OK(collectives::CopyNow(ViewOf(array), tensor));
  }
  return tensor;
}

// From cudaMallocAsync. The process's end frees it.
Tensor Pooled(int64_t count, Gpu gpu) {
  void* data = nullptr;
  ProgramCuda::Get().cudaSetDevice(gpu.index);
  Require(ProgramCuda::Get().allocate_pooled(&data, count * 4, nullptr) ==
              cudaSuccess,
          "pooled memory");
  Tensor tensor = Tensor(data, DType::kInt32, {count}).On(gpu);
  EXPECT_OK(collectives::AwaitStream(tensor));
  return tensor;
}

TEST(GpuBuffers, CallsTakeTurnsAndARepeatedOutputIsWrittenOnce) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  OnEach(groups, [&](Group& group) {
    for (const int64_t count : {int64_t{5}, kStaged}) {
      const Tensor x = Upload(Ramp(count, group.rank()), group);
      const std::vector<Tensor> tied = {x, x};
      const auto first = group.AllReduceAsync(tied, {.out = tied});
      const auto second = group.AllReduceAsync(tied, {.out = tied});
      EXPECT_OK(group.Broadcast(tied, 1, {.out = tied}).status());
      EXPECT_TRUE(Equals(x, Ramp(count, 2, 4)));
    }
  });
}

TEST(GpuBuffers, TheRootOfABroadcastMayBeExpanded) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  OnEach(groups, [&](Group& group) {
    const Tensor memory = Upload(Ramp(20, 100 * group.rank()), group);
    const Tensor rows = Tensor(memory.mutable_data(), DType::kInt32, {2, 10},
                               {40 * group.rank(), 4})
                            .On(memory.gpu());
    ASSERT_OK(group.Broadcast(rows, 0, {.out = rows}).status());
    EXPECT_TRUE(
        Equals(memory.Slice(0, 10, 20), Ramp(10, group.rank() == 0 ? 10 : 0)));
  });
}

TEST(GpuStreams, ACallWaitsForTheWorkBeforeItAndDoesNotBlockItsCaller) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  ExpectWorking(groups);
  for (const Hint hint : {Hint::kAuto, Hint::kRing}) {
    for (const bool pooled : {false, true}) {
      OnEach(groups, [&](Group& group) {
        const auto make = [&] {
          return pooled ? Pooled(kStaged, *group.gpu())
                        : Share(Ramp(kStaged, -1, 0), group);
        };
        const Tensor values = Upload(Ramp(kStaged, group.rank()), group);
        const Tensor input = make();
        const Tensor output = make();
        // One stream has yet to write the input, and another the output.
        Gate before_input(group.gpu()->index);
        Gate before_output(group.gpu()->index);
        before_input.CopyBehind(values, input);
        before_output.CopyBehind(values, output);
        const Future<Tensor> sum = group.AllReduceAsync(
            input.On(before_input.gpu()),
            {.out = output.On(before_output.gpu()), .hint = hint});
        for (Gate* gate : {&before_input, &before_output}) {
          EXPECT_OK(group.Barrier({.key = 1}));
          EXPECT_FALSE(sum.WaitFor(absl::Milliseconds(20)));
          gate->Open();
        }
        EXPECT_TRUE(Equals(sum.Get().value(), Ramp(kStaged, 1, 2)));
      });
    }
  }
  EXPECT_TRUE(UsedNccl(testbed, 4));
}

TEST(GpuStreams, ATimeoutNamesTheReplicaWhoseStreamIsStuck) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  ExpectWorking(groups);
  OnEach(groups, [](Group& group) {
    const Tensor x = group.Empty({4}, DType::kFloat32).value();
    Gate gate(group.gpu()->index);
    if (group.rank() == 0) gate.Open();
    EXPECT_TRUE(
        Failed(group
                   .AllReduce(x.On(gate.gpu()),
                              {.out = x, .timeout = absl::Milliseconds(300)})
                   .status(),
               Code::kDeadlineExceeded, {1},
               {"its CUDA stream has not got that far"}));
  });
}

TEST(GpuStreams, AStuckStreamHoldsUpNeitherLargerCallsNorClosing) {
  const Testbed testbed(WithGpus({1}));
  Groups groups = testbed.Connect();
  const Tensor large = Pooled(1 << 20, *groups[0].gpu());
  ExpectWorking(groups);
  const Gate gate(groups[0].gpu()->index);
  const Future<Tensor> stuck =
      groups[0].AllReduceAsync(large.On(gate.gpu()), {.out = large});
  groups.clear();
  EXPECT_FALSE(stuck.Wait().ok());
}

// The first call's input is copied to staging memory only after it has failed.
TEST(GpuStreams, AFailedCallKeepsItsStagingUntilItsStreamHasPassed) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    const Tensor stale = Upload(Ramp(4, 1000), group);
    const Tensor fresh = Upload(Ramp(4, group.rank()), group);
    std::optional<Gate> first(std::in_place, group.gpu()->index);
    Gate second(group.gpu()->index);
    const Future<Tensor> failed = group.AllReduceAsync(
        stale.On(first->gpu()), {.name = absl::StrCat(group.rank())});
    EXPECT_EQ(failed.Wait().code(), Code::kInvalidArgument);
    const Tensor output =
        Tensor::Empty({4}, DType::kInt32, second.gpu()).value();
    const Future<Tensor> sum = group.AllReduceAsync(fresh, {.out = output});
    EXPECT_OK(collectives::AwaitStream(fresh));
    first.reset();
    second.Open();
    EXPECT_TRUE(Equals(sum.Get().value(), Ramp(4, 1, 2)));
  });
}

TEST(GpuMemory, AnInputMayLieInItsOutput) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  for (const Hint hint : {Hint::kAuto, Hint::kRing}) {
    OnEach(groups, [hint](Group& group) {
      // Each rank's part starts where the other's will end up.
      const int other = 1 - group.rank();
      const Tensor whole =
          Share(Ramp(2 * kStaged, (group.rank() - other) * kStaged), group);
      EXPECT_OK(
          group
              .AllGather(whole.Slice(0, other * kStaged, (other + 1) * kStaged),
                         {.out = whole, .hint = hint})
              .status());
      EXPECT_TRUE(Equals(whole, Ramp(2 * kStaged, 0)));
    });
  }
}

// Mappings of whole pages tend to touch.
TEST(GpuMemory, ARaggedListMaySpanAllocationsThatTouch) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  constexpr int64_t kCount = 1 << 19;
  OnEach(groups, [](Group& group) {
    TensorList list(6);
    for (size_t i = 0; i < list.size(); ++i) {
      list[i] = Share(Ramp(kCount * group.rank(), i), group);
    }
    for (const Hint hint : {Hint::kAuto, Hint::kRing}) {
      const std::vector<Tensor> all =
          group.AllGather(list, {.hint = hint}).value();
      EXPECT_TRUE(Equals(all[2], Ramp(kCount, hint == Hint::kAuto ? 2 : 3)));
      std::reverse(list.begin(), list.end());
    }
    EXPECT_OK(group.AllGather(list, {.hint = Hint::kRing}).status());
  });
}

TEST(GpuMemory, ATensorThatIsNotWhereItSaysIsABadArgument) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    const std::vector<int> on_host(4);
    const Tensor good = Upload(Ramp(4, 0), group);
    const std::pair<TensorView, std::string> rows[] = {
        {good.On({}), "on the host, but it is on GPU"},
        {TensorView(on_host).On(group.gpu()), "but it is on the host"},
        {good.On(Gpu{99}), "says that it is on GPU 99"},
        {TensorView(good.data(), DType::kInt32, {4}, {int64_t{1} << 36})
             .On(group.gpu()),
         "reaches past its memory"}};
    for (const auto& [bad, text] : rows) {
      EXPECT_TRUE(
          Failed(group.AllReduce(group.rank() == 1 ? bad : good).status(),
                 Code::kInvalidArgument, {1}, {text}));
    }
  });
  ExpectWorking(groups);
}

TEST(GpuMemory, ResultsAndEmptyTensorsOutlastTheGroup) {
  const Testbed testbed(WithGpus({1}));
  Groups groups = testbed.Connect();
  const Tensor zeros = groups[0].Empty({kStaged}, DType::kInt32).value();
  const Tensor sum =
      groups[0].AllReduce(Upload(Ramp(kStaged, 3), groups[0])).value();
  EXPECT_EQ(zeros.gpu(), groups[0].gpu());
  groups.clear();
  groups = testbed.Connect();
  ExpectWorking(groups);
  EXPECT_TRUE(Equals(zeros, Ramp(kStaged, 0, 0)));
  EXPECT_TRUE(Equals(sum, Ramp(kStaged, 3)));
}

TEST(GpuMemory, CallsLeaveTheCurrentDeviceAlone) {
  const TestbedOptions options = WithGpus({1, 1});
  const Testbed testbed(options);
  Groups groups = testbed.Connect();
  OnEach(groups, [&](Group& group) {
    const int others = options.named_devices[1 - group.rank()].gpus[0];
    ProgramCuda::Get().cudaSetDevice(others);
    EXPECT_OK(Sum(group, kMedium).Wait());
    int current = -1;
    ProgramCuda::Get().cudaGetDevice(&current);
    EXPECT_EQ(current, others);
  });
}

// The doubles end a process that frees what another has open.
TEST(GpuMemory, TensorsMayBeFreedAsSoonAsTheirCallHasEnded) {
  const Testbed testbed(WithGpus({2}));
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    const Tensor busy = group.Empty({kStaged}, DType::kInt32).value();
    for (int i = 0; i < 20; ++i) {
      std::optional<Future<Tensor>> sum =
          group.AllReduceAsync(Upload(Ramp(kStaged, i), group));
      // It keeps NCCL at work while the first call's tensors are freed.
      const Future<Tensor> next = group.AllReduceAsync(busy, {.out = busy});
      EXPECT_TRUE(Equals(sum->Get().value(), Ramp(kStaged, 2 * i, 2)));
      sum.reset();
      EXPECT_OK(next.Wait());
    }
  });
}

TEST(GpuStreams, ACallDuringACaptureIsRefusedEverywhere) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    const ProgramCuda& cuda = ProgramCuda::Get();
    const Gpu stream = collectives::LoadCuda()
                           .value()
                           ->CreateStream(group.gpu()->index)
                           .value();
    const Tensor x = Upload(Ramp(4, 0), group).On(stream);
    if (group.rank() == 1)
      cuda.cudaStreamBeginCapture(stream.stream, cudaStreamCaptureModeRelaxed);
    for (const std::optional<int> axis : {std::optional<int>(), {0}}) {
      EXPECT_TRUE(Failed(group.AllReduce(x, {.axis = axis}).status(),
                         Code::kUnimplemented, {1},
                         {"captured into a CUDA graph"}));
    }
    cudaGraph_t graph = nullptr;
    if (group.rank() == 1) cuda.cudaStreamEndCapture(stream.stream, &graph);
    EXPECT_TRUE(Equals(group.AllReduce(x).value(), Ramp(4, 0, 2)));
  });
}

TEST(GpuStreams, SoIsACallWhoseTurnComesDuringACapture) {
  const Testbed testbed(WithGpus({1}));
  Groups groups = testbed.Connect();
  Group& group = groups[0];
  const Gpu stream =
      collectives::LoadCuda().value()->CreateStream(group.gpu()->index).value();
  const Tensor x = Upload(Ramp(4, 0), group);
  Gate gate(stream.index);
  const Future<Tensor> first =
      group.AllReduceAsync(x.On(gate.gpu()), {.out = x});
  const Future<Tensor> held = group.AllReduceAsync(x.On(stream), {.out = x});
  ProgramCuda::Get().cudaStreamBeginCapture(stream.stream,
                                            cudaStreamCaptureModeRelaxed);
  gate.Open();
  EXPECT_TRUE(Failed(held.Wait(), Code::kUnimplemented, {0}, {"CUDA graph"}));
  cudaGraph_t graph = nullptr;
  ProgramCuda::Get().cudaStreamEndCapture(stream.stream, &graph);
}

// The doubles hold a descriptor for each allocation, mapping and event.
TEST(DoublesMemory, TheDaemonMapsNothingAndStagingDoesNotPileUp) {
  const Testbed testbed(WithGpus({1}));
  Groups groups = testbed.Connect();
  Group& group = groups[0];
  ExpectWorking(groups);
  CountEngines(testbed);
  const int descriptors = CountDescriptors(testbed.pid(0));
  const Switch no_handles("no-ipc", testbed.pid(0));
  for (int64_t mebibytes = 3; mebibytes < 30; mebibytes += 2) {
    const Tensor x =
        Tensor::Empty({mebibytes << 20}, DType::kUInt8, group.gpu()).value();
    EXPECT_OK(group.Broadcast(x, 0, {.out = x}).status());
    EXPECT_OK(Sum(group, kStaged, {}, Memory::kShared).Wait());
  }
  EXPECT_TRUE(UsedNccl(testbed, 28));
  EXPECT_TRUE(Eventually(
      [&] { return CountDescriptors(testbed.pid(0)) <= descriptors + 1; }));
}

TEST(DoublesMemory, SmallCallsShareStagingAndQueuedOnesLeaveNothingMapped) {
  const Testbed testbed(WithGpus({1}));
  Groups groups = testbed.Connect();
  const Tensor x = Upload(Ramp(4, 0), groups[0]);
  EXPECT_OK(groups[0].AllReduce(x).status());
  const int descriptors = CountDescriptors(testbed.pid(0));
  constexpr int kWindow = 40;
  std::deque<Future<Tensor>> window;
  for (int i = 0; i < 10 * kWindow; ++i) {
    window.push_back(groups[0].AllReduceAsync(x));
    if (window.size() < kWindow) continue;
    EXPECT_TRUE(Equals(window.front().Get().value(), Ramp(4, 0)));
    window.pop_front();
    // An event and a result for each.
    ASSERT_LT(CountDescriptors(testbed.pid(0)), descriptors + 2 * kWindow + 10);
  }
}

void ExpectHostPathWith(const std::string& fault) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  const Switch no_ipc(fault);
  testing::internal::CaptureStderr();
  ExpectWorking(groups);
  OnEach(groups, [](Group& group) {
    EXPECT_OK(Sum(group, kMedium, {}, Memory::kShared).Wait());
  });
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_THAT(log, testing::HasSubstr("GPU:1 go through host memory"));
  EXPECT_EQ(std::count(log.begin(), log.end(), '\n'), 2) << log;
  EXPECT_EQ(CountEngines(testbed).nccl, 0);
}

TEST(DoublesMemory, WithoutIpcTensorsGoThroughTheHost) {
  ExpectHostPathWith("no-ipc");
}

TEST(DoublesMemory, WithoutIpcOfEventsTensorsGoThroughTheHost) {
  ExpectHostPathWith("no-event-ipc");
}

TEST(DoublesMemory, ACallWithNoRoomForStagingGoesThroughTheHost) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  ExpectWorking(groups);
  const EngineCounts before = CountEngines(testbed);
  testing::internal::CaptureStderr();
  {
    const Switch full("out-of-memory", testbed.pid(1));
    OnEach(groups, [](Group& group) {
      for (int i = 0; i < 2; ++i) EXPECT_OK(Sum(group, 1 << 20).Wait());
    });
  }
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_THAT(log, testing::HasSubstr("GPU:1 go through host memory whenever"));
  EXPECT_EQ(std::count(log.begin(), log.end(), '\n'), 1) << log;
  EXPECT_EQ(CountEngines(testbed).cpu, before.cpu + 2);
  OnEach(groups, [](Group& group) { EXPECT_OK(Sum(group, 1 << 20).Wait()); });
  EXPECT_TRUE(UsedNccl(testbed, before.nccl + 1));
}

TEST(DoublesMemory, AResultWithNoRoomForStagingBreaksTheGroup) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  const std::vector<Tensor> parts = {
      groups[0].Empty({1 << 20}, DType::kInt32).value(),
      groups[1].Empty({1 << 20}, DType::kInt32).value()};
  const Switch full("out-of-memory", testbed.pid(1));
  OnEach(groups, [&](Group& group) {
    EXPECT_TRUE(Failed(group.AllGather(parts[group.rank()]).status(),
                       Code::kCancelled, {1}, {"Out of memory", "on GPU 1"}));
  });
}

}  // namespace
}  // namespace muster::test
