#include "collectives/base/cpu_quota.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <string>

namespace muster::collectives {
namespace {

class CpuQuotaTest : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& name, const std::string& text) {
    const std::filesystem::path path = root_ + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << "\n";
  }

  CpuQuota Open() const { return CpuQuota(root_); }
  double Read() const { return Open().cores(); }

  void WriteQuota(const std::string& quota) {
    Write("/proc/self/cgroup", "0::/");
    Write("/sys/fs/cgroup/cpu.max", quota + " 100000");
  }
  void WriteThrottled(int periods) {
    Write("/sys/fs/cgroup/cpu.stat",
          "nr_periods 900\nnr_throttled " + std::to_string(periods));
  }

 private:
  const std::string root_ =
      testing::TempDir() + "cpu-quota-" + std::to_string(getpid());
};

TEST_F(CpuQuotaTest, ThereIsNoneWithoutCgroupsOrLimits) {
  EXPECT_TRUE(std::isinf(Read()));
  Write("/proc/self/cgroup", "3:cpuset:/a\n1:cpu:/\nnonsense\n0::/");
  Write("/sys/fs/cgroup/cpu.max", "max 100000");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  Write("/sys/fs/cgroup/cpu/a/cpu.cfs_quota_us", "1000");
  Write("/sys/fs/cgroup/cpu/a/cpu.cfs_period_us", "100000");
  EXPECT_TRUE(std::isinf(Read()));
}

TEST_F(CpuQuotaTest, TheLeastOnTheWayToTheTopCounts) {
  Write("/proc/self/cgroup", "0::/pods/pod:1/main");
  Write("/sys/fs/cgroup/pods/cpu.max", "800000 100000");
  Write("/sys/fs/cgroup/pods/pod:1/cpu.max", "125000 50000");
  Write("/sys/fs/cgroup/pods/pod:1/main/cpu.max", "max 100000");
  Write("/sys/fs/cgroup/pods/other/cpu.max", "1000 100000");
  EXPECT_EQ(Read(), 2.5);
}

TEST_F(CpuQuotaTest, AContainerSeesItsOwnCgroupAtTheTop) {
  Write("/proc/self/cgroup", "0::/");
  Write("/sys/fs/cgroup/cpu.max", "200000 100000");
  EXPECT_EQ(Read(), 2);

  Write("/proc/self/cgroup", "4:cpu,cpuacct:/docker/0123");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(Read(), 0.5);
}

TEST_F(CpuQuotaTest, ASmallQuotaAllowsNoSpinning) {
  WriteQuota("max");
  EXPECT_TRUE(Open().AllowsSpinning(absl::UnixEpoch()));
  WriteQuota("150000");
  EXPECT_FALSE(Open().AllowsSpinning(absl::UnixEpoch()));
}

TEST_F(CpuQuotaTest, SpinningStopsWhileItUsesUpTheQuota) {
  WriteQuota("400000");
  int throttled = 7;  // Those before the process began do not count.
  WriteThrottled(throttled);
  CpuQuota quota = Open();
  absl::Time now = absl::UnixEpoch();
  // Returns in how many of the kernel's periods the thread spun.
  const auto run = [&](int periods, bool spinning_is_too_much) {
    int spun = 0;
    for (int period = 0; period < periods; ++period) {
      if (!quota.AllowsSpinning(now += absl::Milliseconds(100))) continue;
      ++spun;
      if (spinning_is_too_much) WriteThrottled(++throttled);
    }
    return spun;
  };
  EXPECT_EQ(run(100, false), 100);
  EXPECT_LE(run(3000, true), 10);
  run(1300, false);
  EXPECT_EQ(run(100, false), 100);

  // After a calm, one throttled period costs only a second.
  WriteThrottled(++throttled);
  EXPECT_EQ(run(100, false), 90);
}

}  // namespace
}  // namespace muster::collectives
