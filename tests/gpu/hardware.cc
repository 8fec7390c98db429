#include "tests/gpu/hardware.h"

#include <sys/resource.h>

#include <filesystem>
#include <fstream>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "collectives/tensor/tensor_copy.h"
#include "muster/v1/status.pb.h"

namespace muster::test {
namespace {

constexpr char kSwitches[] = "MUSTER_DOUBLES_SWITCHES";

std::string PathOfSwitch(const std::string& name, pid_t pid) {
  Require(OnDoubles(), "the doubles");
  return absl::StrCat(std::getenv(kSwitches), "/", name,
                      pid == 0 ? "" : absl::StrCat(".", pid));
}

class SwitchFolder : public testing::Environment {
 public:
  void SetUp() override {
    // The doubles take a descriptor for each allocation and event.
    rlimit files = {};
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    // The child of a death test would leave its folder behind.
    if (std::getenv(kSwitches) != nullptr) return;
    path_ = testing::TempDir() + "muster-switches-XXXXXX";
    setenv(kSwitches, mkdtemp(path_.data()), 1);
  }
  void TearDown() override { std::filesystem::remove_all(path_); }

 private:
  std::string path_;
};

[[maybe_unused]] const auto* const kFolder =
    testing::AddGlobalTestEnvironment(new SwitchFolder());

}  // namespace

bool OnDoubles() {
  static const bool kOnDoubles = collectives::SharedLibrary("libcuda.so.1")
                                     .Find<void()>("ncclGetVersion") != nullptr;
  return kOnDoubles;
}

TestbedOptions WithGpus(const std::vector<int>& counts) {
  const int available = collectives::LoadCuda().value()->count();
  const bool enough =
      std::accumulate(counts.begin(), counts.end(), 0) <= available;
  TestbedOptions options = {.transport = Transport::kSharedMemory};
  int next = 0;
  for (const int count : counts) {
    for (int i = 0; i < count; ++i) {
      if (i == 0 || !enough) options.named_devices.emplace_back();
      options.named_devices.back().gpus.push_back(next++ % available);
    }
  }
  return options;
}

std::vector<int> DeviceCountsOf(const TestbedOptions& options) {
  std::vector<int> counts(options.named_devices.size());
  for (size_t i = 0; i < counts.size(); ++i)
    counts[i] = options.named_devices[i].size();
  return counts;
}

EngineCounts CountEngines(const Testbed& testbed) {
  EngineCounts counts;
  const v1::WorkerStatus status = testbed.StatusOf(0);
  for (const v1::GroupStatus& group : status.groups()) {
    counts.cpu += group.cpu_calls();
    counts.nccl += group.nccl_calls();
  }
  counts.why_not_nccl = status.groups(0).why_not_nccl();
  return counts;
}

testing::AssertionResult UsedNccl(const Testbed& testbed, int64_t calls) {
  const EngineCounts counts = CountEngines(testbed);
  if (counts.nccl >= calls ||
      (!OnDoubles() &&
       absl::StrContains(counts.why_not_nccl, "share one GPU"))) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "NCCL has completed " << counts.nccl
                                     << " calls: " << counts.why_not_nccl;
}

const ProgramCuda& ProgramCuda::Get() {
  static const auto* const cuda = new ProgramCuda();
  Require(cuda->runtime.status().ok(), "the CUDA runtime");
  return *cuda;
}

Gate::Gate(int gpu)
    : gpu_(collectives::LoadCuda().value()->CreateStream(gpu).value()),
      waited_(opened_->get_future()) {
  const auto wait = [](void* future) {
    static_cast<std::future<void>*>(future)->wait();
  };
  Require(ProgramCuda::Get().cudaLaunchHostFunc(gpu_.stream, wait, &waited_) ==
              cudaSuccess,
          "a gate");
}

Gate::~Gate() {
  Open();
  EXPECT_OK(collectives::LoadCuda().value()->Synchronize(gpu_));
}

void Gate::CopyBehind(const TensorView& source, const Tensor& target) const {
  EXPECT_OK(
      EnqueueCopy(*collectives::LoadCuda().value(), source, target, gpu_));
}

void Gate::Open() {
  if (opened_) std::exchange(opened_, std::nullopt)->set_value();
}

Switch::Switch(const std::string& name, pid_t pid)
    : path_(PathOfSwitch(name, pid)) {
  const std::ofstream file(path_);
}

Switch::~Switch() { std::filesystem::remove(path_); }

void AwaitSwitch(const std::string& name, pid_t pid) {
  Require(Eventually(
              [&] { return std::filesystem::remove(PathOfSwitch(name, pid)); }),
          absl::StrCat(name, " in process ", pid));
}

}  // namespace muster::test
