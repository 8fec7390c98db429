#include "collectives/nccl/gpus.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"
#include "collectives/nccl/communicator.h"

namespace muster::collectives {
namespace {

// To NCCL, two machines of one name are two hosts.
std::string HostAsNcclSeesIt() {
  if (const char* const chosen = std::getenv("NCCL_HOSTID")) return chosen;
  std::array<char, HOST_NAME_MAX + 1> name = {};
  gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return absl::StrCat(name.data(), "/", boot);
}

// NCCL refuses two ranks with one host and bus id, unless from 2.30 on it is
// told otherwise.
std::string IdentityOf(const std::string& bus_id, int nccl_version) {
  constexpr size_t kMostHostBytes = 128;
  const char* const sharing = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
  const bool may_share = nccl_version >= 23000 && sharing != nullptr &&
                         absl::string_view(sharing) == "1";
  return absl::StrCat(Printable(HostAsNcclSeesIt(), kMostHostBytes), "/",
                      bus_id, "/", may_share ? getpid() : 0);
}

absl::Status NoSuchGpu(int index, int count) {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return absl::FailedPreconditionError(absl::StrCat(
      "Cannot use gpu:", index, ": ",
      visible != nullptr ? absl::StrCat("CUDA_VISIBLE_DEVICES is \"", visible,
                                        "\", which leaves ")
                         : "this machine has ",
      count == 1 ? "gpu:0 only" : absl::StrCat("gpu:0 to gpu:", count - 1),
      "."));
}

}  // namespace

Gpus::Gpus(const Cuda& cuda, int worker_id)
    : cuda_(cuda), nccl_(LoadNccl()), queue_(worker_id) {}

Gpus::~Gpus() = default;

absl::StatusOr<std::unique_ptr<Gpus>> Gpus::Open(absl::Span<const int> indices,
                                                 int worker_id) {
  MUSTER_ASSIGN_OR_RETURN(const Cuda* loaded, LoadCuda());
  const Cuda& cuda = *loaded;
  auto gpus = absl::WrapUnique(new Gpus(cuda, worker_id));
  for (const int index : indices) {
    if (index >= cuda.count()) return NoSuchGpu(index, cuda.count());
    const absl::StatusOr<std::string> bus_id = cuda.BusIdOf(index);
    const absl::StatusOr<Gpu> nccl_stream = cuda.CreateStream(index);
    const absl::StatusOr<Gpu> copy_stream = cuda.CopyStream(index);
    for (const absl::Status& status :
         {bus_id.status(), nccl_stream.status(), copy_stream.status()}) {
      if (status.ok()) continue;
      return absl::FailedPreconditionError(
          absl::StrCat("Cannot use gpu:", index, ": ", status.message(), "."));
    }
    HeldGpu& gpu =
        gpus->held_.try_emplace(index, *gpus, cuda, index).first->second;
    gpu.bus_id = *bus_id;
    gpu.identity =
        IdentityOf(*bus_id, gpus->nccl_.ok() ? (*gpus->nccl_)->version() : 0);
    gpu.nccl_stream = *nccl_stream;
    gpu.copy_stream = *copy_stream;
  }
  return gpus;
}

void Gpus::Retire(std::unique_ptr<Communicator> communicator) {
  communicator->Abort();
  retired_.push_back(std::move(communicator));
}

void Gpus::Advance() {
  retired_.remove_if(
      [](const auto& communicator) { return communicator->WindDown(); });
  Sweep();
}

void Gpus::Sweep() {
  if (working()) return;
  for (auto& [index, gpu] : held_) gpu.memory.Sweep();
}

void Gpus::Tick(absl::Time now) {
  for (auto& [index, gpu] : held_) gpu.memory.Tick(now);
}

}  // namespace muster::collectives
