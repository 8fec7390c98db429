#include "cluster/discovery/job_size.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "cluster/discovery/launchers.h"

namespace muster::cluster {
namespace {

// kPart counts only some of the job, such as its hosts, or the processes on
// one.
enum class Meaning { kSize, kPart, kRank };

struct SizeVariable {
  const char* name;
  Meaning meaning;
};

// Sizes come first, since they make the better evidence. RANK and LOCAL_SIZE
// are left out, as programs use those names for other things.
constexpr SizeVariable kSizeVariables[] = {
    {"WORLD_SIZE", Meaning::kSize},
    {"OMPI_COMM_WORLD_SIZE", Meaning::kSize},
    {"PMI_SIZE", Meaning::kSize},
    {"SLURM_STEP_NUM_TASKS", Meaning::kSize},
    {"MV2_COMM_WORLD_SIZE", Meaning::kSize},
    {"FLUX_JOB_SIZE", Meaning::kSize},
    {"HOROVOD_SIZE", Meaning::kSize},
    {"JSM_NAMESPACE_SIZE", Meaning::kSize},
    {"MPIRUN_NPROCS", Meaning::kSize},
    {"PADDLE_TRAINERS_NUM", Meaning::kSize},
    {"LOCAL_WORLD_SIZE", Meaning::kPart},
    {"GROUP_WORLD_SIZE", Meaning::kPart},
    {"CROSS_SIZE", Meaning::kPart},
    {"MPI_LOCALNRANKS", Meaning::kPart},
    {"PALS_LOCAL_SIZE", Meaning::kPart},
    {"AWS_BATCH_JOB_NUM_NODES", Meaning::kPart},
    {"SKYPILOT_NUM_NODES", Meaning::kPart},
    {"LOCAL_RANK", Meaning::kRank},
    {"OMPI_COMM_WORLD_RANK", Meaning::kRank},
    {"PMI_RANK", Meaning::kRank},
    {"PMI_ID", Meaning::kRank},
    {"PMIX_RANK", Meaning::kRank},
    {"SLURM_PROCID", Meaning::kRank},
    {"MV2_COMM_WORLD_RANK", Meaning::kRank},
    {"FLUX_TASK_RANK", Meaning::kRank},
    {"HOROVOD_RANK", Meaning::kRank},
    {"JSM_NAMESPACE_RANK", Meaning::kRank},
    {"PALS_RANKID", Meaning::kRank},
    {"ALPS_APP_PE", Meaning::kRank}};

// 0 if the variable holds none.
int CountIn(const Environment& environment, const char* name) {
  return environment.GetNumber(name, 0, std::numeric_limits<int>::max() - 1)
      .value_or(0);
}

// `allowed(variable)` is the largest job that the variable may show unnoticed.
template <typename Allowed>
std::optional<JobSize> FindJobBeyond(const Environment& environment,
                                     Allowed allowed) {
  std::optional<JobSize> largest;
  for (const SizeVariable& variable : kSizeVariables) {
    const int processes = CountIn(environment, variable.name) +
                          (variable.meaning == Meaning::kRank ? 1 : 0);
    if (processes <= allowed(variable)) continue;
    if (largest && processes <= largest->processes) continue;
    largest = {
        processes,
        absl::StrCat(variable.name, " says that this process is one of ",
                     variable.meaning == Meaning::kSize ? "" : "at least ",
                     processes)};
  }
  return largest;
}

}  // namespace

std::optional<JobSize> FindAnyJob(const Environment& environment) {
  return FindJobBeyond(environment, [](const SizeVariable&) { return 1; });
}

std::optional<JobSize> FindUnknownJob(const Environment& environment) {
  const std::optional<Launch> launch = FindLaunch(environment);
  if (!launch) return FindAnyJob(environment);
  // Each task of srun may run a launcher of its own, and so may each rank of an
  // mpiexec. But beside a job of one, mpiexec may just as well be the inner.
  int outer = launch->size;
  const auto allow = [&](const char* name) {
    outer = std::max(outer, CountIn(environment, name));
  };
  allow("SLURM_STEP_NUM_TASKS");
  if (launch->size > 1) allow("OMPI_COMM_WORLD_SIZE");
  if (launch->size > 1 && IsHydra(environment)) allow("PMI_SIZE");
  return FindJobBeyond(environment, [&](const SizeVariable& variable) {
    // Those may describe the allocation, of which a launcher uses a part.
    if (variable.meaning == Meaning::kPart) {
      return std::numeric_limits<int>::max();
    }
    return absl::string_view(variable.name) == "WORLD_SIZE" ? launch->size
                                                            : outer;
  });
}

absl::Status CheckNoUnknownJob(const Environment& environment,
                               const Discovery& found) {
  if (found.source != kDefaultSource && !found.launch) return absl::OkStatus();
  const std::optional<JobSize> job = FindUnknownJob(environment);
  if (!job) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      job->evidence,
      ", but its launcher does not say where the others are. Start the job "
      "with `muster "
      "run`, torchrun, deepspeed, srun, or the mpiexec of Open MPI, MPICH or "
      "Intel MPI; or list the workers in a cluster file; or start musterd and "
      "set MUSTER_ADDRESS. For a cluster in each process, put `muster run "
      "--workers 1` before the program."));
}

}  // namespace muster::cluster
