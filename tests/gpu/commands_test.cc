// musterd and the muster command with GPUs, and with the real libraries.

#include <nccl.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "collectives/nccl/gpus.h"
#include "collectives/nccl/nccl_library.h"
#include "gmock/gmock.h"
#include "tests/gpu/hardware.h"
#include "tests/support/cases.h"

namespace muster::test {
namespace {

using testing::HasSubstr;

std::string MusterCommand() {
  return std::filesystem::path(MUSTER_TEST_DAEMON).replace_filename("muster");
}

std::string OutputOf(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), MusterCommand());
  Process process(arguments);
  std::string output;
  while (const std::optional<std::string> line = process.ReadLine())
    output += *line + "\n";
  EXPECT_EQ(process.End(), "exit 0");
  return output;
}

std::string RefusalOf(const std::string& devices,
                      std::vector<std::string> environment = {}) {
  Process daemon({MUSTER_TEST_DAEMON, "--devices", devices},
                 std::move(environment));
  EXPECT_EQ(daemon.End(), "exit 1");
  return daemon.Log();
}

TEST(GpuCommands, BenchTakesGpus) {
  const std::string devices =
      collectives::LoadCuda().value()->count() > 1 ? "gpu:0;gpu:1" : "gpu:0";
  for (const auto& [collective, memory] :
       {std::pair("all-reduce", "plain"), {"all-gather", "shared"}}) {
    const Json report = Json::parse(
        OutputOf({"bench", "--workers=2", "--devices", devices,
                  "--sizes=8,256KiB", "--iterations=2", "--collective",
                  collective, "--memory", memory, "--json"}));
    EXPECT_EQ(report.at("device"), "gpu");
    EXPECT_EQ(report.at("ranks"), 2);
  }
}

TEST(DoublesCommands, StatusShowsTheDevicesAndTheEngine) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  ExpectWorking(groups);
  const Switch hold("hold");
  const std::deque<Sum> sums = StartSums(groups, kSmall);
  AwaitSwitch("holding", testbed.pid(0));
  const std::string address = "--address=" + testbed.OptionsFor(0).address;
  EXPECT_THAT(OutputOf({"status", address}),
              testing::AllOf(HasSubstr("/task:1/device:GPU:1"),
                             HasSubstr("calls by engine: nccl 2, cpu 0"),
                             HasSubstr("all_reduce #3 has run on NCCL")));
  const Json group = Json::parse(
      OutputOf({"status", address, "--json"}))["clusters"][0]["groups"][0];
  EXPECT_EQ(group["calls_by_engine"]["nccl"], 2);
  EXPECT_EQ(group["pending"][0]["engine"], "nccl");
}

TEST(DoublesCommands, GpusAreNumberedWithinTheVisibleOnes) {
  EXPECT_EQ(RefusalOf("gpu:4"),
            "musterd: Cannot use gpu:4: this machine has gpu:0 to gpu:3.\n");
  EXPECT_EQ(RefusalOf("gpu:2", {"CUDA_VISIBLE_DEVICES=2"}),
            "musterd: Cannot use gpu:2: CUDA_VISIBLE_DEVICES is \"2\", which "
            "leaves gpu:0 only.\n");
  EXPECT_EQ(RefusalOf("cpu:0,gpu:0", {"CUDA_VISIBLE_DEVICES="}),
            "musterd: Cannot use a GPU: CUDA_VISIBLE_DEVICES is \"\", which "
            "leaves none.\n");

  // This process has looked already, and goes on seeing all four.
  const TestbedOptions options = WithGpus({2});
  const ScopedVariable visible("CUDA_VISIBLE_DEVICES", "3,1");
  const Testbed testbed(options);
  Groups groups = testbed.Connect();
  EXPECT_THAT(groups[0].device(), testing::EndsWith("GPU:0"));
  EXPECT_EQ(groups[0].gpu(), Gpu{3});
  EXPECT_EQ(groups[1].gpu(), Gpu{1});
  ExpectWorking(groups);
  EXPECT_TRUE(UsedNccl(testbed, 2));
}

TEST(DoublesCommands, AMirroredStrategyStartsADaemonForItsGpus) {
  Strategy strategy =
      Strategy::Create({Arrangement::kMirrored, {"gpu:3", "/device:GPU:1"}})
          .value();
  EXPECT_EQ(strategy.cluster_resolver().num_accelerators, 2);
  EXPECT_OK(strategy.Run([](ReplicaContext& replica) {
    EXPECT_EQ(replica.group().gpu(), Gpu{1 + 2 * replica.rank()});
    EXPECT_OK(Sum(replica.group(), kMedium).Wait());
  }));
}

TEST(DoublesCommands, NcclsVariablesDoNotOverruleTheDaemon) {
  const ScopedVariable blocking("NCCL_COMM_BLOCKING", "1");
  const ScopedVariable id("NCCL_COMM_ID", "127.0.0.1:1");
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  ExpectWorking(groups);
  EXPECT_TRUE(UsedNccl(testbed, 2));
}

TEST(DoublesCommands, AGpuIsKnownByItsHostsBootId) {
  std::string boot;
  ASSERT_TRUE(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot);
  EXPECT_THAT(collectives::Gpus::Open({0}, 0).value()->at(0).identity,
              HasSubstr(boot));
}

// Load fails if it lacks any symbol that muster uses.
TEST(RealLibraries, NcclHasEverySymbol) {
  ASSERT_FALSE(OnDoubles());
  const absl::StatusOr<const collectives::Nccl*> nccl = collectives::LoadNccl();
  ASSERT_OK(nccl.status());
  EXPECT_EQ((*nccl)->version(), NCCL_VERSION_CODE);
}

// A runtime that lacked a symbol would be the reason given.
TEST(RealLibraries, TheRuntimeSaysWhyThereIsNoGpu) {
  ASSERT_OK(ProgramCuda::Get().runtime.status());
  const bool has_driver = collectives::SharedLibrary("libcuda.so.1").loaded();
  const std::string why =
      has_driver
          ? "Cannot use a GPU: CUDA_VISIBLE_DEVICES is \"\", which leaves none."
          : "Cannot use a GPU: this machine has no NVIDIA driver.";
  const ScopedVariable none("CUDA_VISIBLE_DEVICES", "");
  EXPECT_EQ(RefusalOf("gpu:0"), "musterd: " + why + "\n");
  EXPECT_EQ(Tensor::Empty({1}, DType::kInt8, Gpu{0}).status(),
            absl::FailedPreconditionError(why));
  EXPECT_EQ(Strategy::Create({Arrangement::kMirrored, {"gpu:0"}}).status(),
            absl::FailedPreconditionError(why));
}

}  // namespace
}  // namespace muster::test
