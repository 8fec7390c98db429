// The double of NCCL's calls. It has only non-blocking communicators.

#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "tests/gpu/doubles/machine.h"
#include "tests/gpu/doubles/nccl_kernel.h"

// It outlasts its abort, so that a later use shows.
struct ncclComm {  // NOLINT(readability-identifier-naming): NCCL's name.
  muster::doubles::Meeting& meeting() const {
    return *reinterpret_cast<muster::doubles::Meeting*>(file->data());
  }

  std::shared_ptr<muster::doubles::SharedFile> file;
  int rank = 0;
  int size = 0;
  int gpu = 0;
  std::atomic<ncclResult_t> state = ncclInProgress;
  std::atomic<bool> seen_ready = false;
  std::atomic<bool> aborted = false;
  std::atomic<int> busy = 0;  // Threads and kernels that use it.
};

namespace muster::doubles {
namespace {

struct OpenGroup {
  struct Launch {
    cudaStream_t stream = nullptr;
    std::vector<Operation> operations;
  };

  int depth = 0;
  std::vector<ncclComm_t> joining;
  std::map<ncclComm_t, Launch> launches;
};
thread_local OpenGroup open_group;

// For what must last as long as the process.
void Keep(std::shared_ptr<void> thing) {
  static auto* const mutex = new std::mutex();
  static auto* const kept = new std::vector<std::shared_ptr<void>>();
  const std::lock_guard lock(*mutex);
  kept->push_back(std::move(thing));
}

void Pause() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }

ncclResult_t Join(ncclComm& comm) {
  if (comm.file == nullptr || IsOn("init-error")) return ncclSystemError;
  Meeting::Rank* const ranks = comm.meeting().ranks;
  if (ranks[comm.rank].present)
    Violation("a unique id was used twice for one rank");
  ranks[comm.rank].gpu = comm.gpu;
  ranks[comm.rank].size = comm.size;
  while (IsOn("hold-init") && !comm.aborted) {
    TurnOn("holding");
    Pause();
  }
  ranks[comm.rank].present = true;
  for (int rank = 0; rank < comm.size; ++rank) {
    while (!ranks[rank].present && !comm.aborted) Pause();
    if (comm.aborted) return ncclInternalError;
    if (ranks[rank].size != comm.size)
      Violation("ranks disagree on the communicator's size");
    if (rank != comm.rank && ranks[rank].gpu == comm.gpu)
      return ncclInvalidUsage;
  }
  return ncclSuccess;
}

void StartLaunch(ncclComm_t comm, OpenGroup::Launch launch) {
  CheckOverlaps(launch.operations, comm->rank, comm->size);
  comm->state = ncclInProgress;
  comm->seen_ready = false;
  comm->busy += 2;
  auto kernel = PendKernel(launch.stream);
  std::thread([comm, launch = std::move(launch),
               pending = std::move(kernel)]() mutable {
    Pause();
    Enqueue(launch.stream, [comm, operations = std::move(launch.operations),
                            pending = std::move(pending)] {
      RunKernel(comm->meeting(), comm->rank, operations);
      --comm->busy;
    });
    comm->state = ncclSuccess;
    --comm->busy;
  }).detach();
}

ncclResult_t Issue(ncclComm_t comm, cudaStream_t stream,
                   const Operation& operation) {
  if (comm->aborted) Violation("a communicator was used after its abort");
  if (!comm->seen_ready)
    Violation("a communicator was used before it was ready");
  if (GpuOf(stream) != comm->gpu)
    Violation("a communicator was given another GPU's stream");
  if (CurrentGpu() != comm->gpu)
    Violation("a communicator was used from another current device");
  if (comm->size == 1 && operation.signature.op == ncclAvg)
    Violation("an average of one rank may skip elements");
  if (operation.signature.count == 0) return ncclSuccess;
  ncclGroupStart();
  OpenGroup::Launch& launch = open_group.launches[comm];
  launch.stream = stream;
  launch.operations.push_back(operation);
  return ncclGroupEnd();
}

}  // namespace

// NOLINTBEGIN(readability-i*): the names are NCCL's.
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  const char* const chosen = std::getenv("MUSTER_DOUBLES_NCCL_VERSION");
  *version = chosen != nullptr ? std::atoi(chosen) : NCCL_VERSION(2, 28, 9);
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError ? "unhandled system error" : "invalid usage";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::shared_ptr<SharedFile> file = SharedFile::Create(sizeof(Meeting));
  Keep(file);
  *id = {};
  std::memcpy(id->internal, &file->handle(), sizeof(SharedFile::Handle));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id,
                                    int rank, ncclConfig_t* config) {
  // As in the real one, the environment beats the arguments.
  const char* const blocking = std::getenv("NCCL_COMM_BLOCKING");
  if (std::getenv("NCCL_COMM_ID") != nullptr)
    Violation("NCCL_COMM_ID gives all communicators one id");
  if (config == nullptr ||
      (blocking != nullptr ? std::atoi(blocking) : config->blocking) != 0)
    Violation("a blocking communicator cannot be aborted safely");
  if (size > kMostRanks || rank < 0 || rank >= size) return ncclInvalidArgument;
  SharedFile::Handle handle;
  std::memcpy(static_cast<void*>(&handle), id.internal, sizeof(handle));
  const std::shared_ptr<ncclComm> comm(
      new ncclComm{SharedFile::Open(handle), rank, size, CurrentGpu()});
  Keep(comm);
  *made = comm.get();
  ncclGroupStart();
  open_group.joining.push_back(*made);
  return ncclGroupEnd();
}

ncclResult_t ncclGroupStart() {
  ++open_group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--open_group.depth > 0) return ncclSuccess;
  OpenGroup group = std::exchange(open_group, {});
  if (!group.joining.empty() && !group.launches.empty())
    Violation("one group both initializes and launches");
  for (ncclComm_t comm : group.joining) {
    ++comm->busy;
    std::thread([comm] {
      comm->state = Join(*comm);
      --comm->busy;
    }).detach();
  }
  for (auto& [comm, launch] : group.launches)
    StartLaunch(comm, std::move(launch));
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (comm->aborted) Violation("a communicator was used after its abort");
  *state = comm->state;
  if (*state == ncclSuccess && IsOn("nccl-error")) {
    comm->meeting().ranks[comm->rank].stopped = true;
    *state = ncclSystemError;
  }
  comm->seen_ready = *state == ncclSuccess;
  return ncclSuccess;
}

// The switch "slow-abort" keeps its kernels running for a while.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm->aborted.exchange(true))
    Violation("a communicator was used after its abort");
  TurnOn("aborted");
  while (IsOn("slow-abort")) Pause();
  if (comm->file != nullptr) comm->meeting().ranks[comm->rank].stopped = true;
  while (comm->busy > 0) Pause();
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count,
                           ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return Issue(comm, stream,
               {{Signature::Kind::kAllGather, type, count}, from, to});
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count,
                           ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return Issue(comm, stream,
               {{Signature::Kind::kAllReduce, type, count, op}, from, to});
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count,
                           ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return Issue(
      comm, stream,
      {{Signature::Kind::kBroadcast, type, count, ncclSum, root}, from, to});
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count,
                        ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return Issue(comm, stream,
               {{Signature::Kind::kReduce, type, count, op, root}, from, to});
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count,
                               ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return Issue(comm, stream,
               {{Signature::Kind::kReduceScatter, type, count, op}, from, to});
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type,
                      int peer, ncclComm_t comm, cudaStream_t stream) {
  return Issue(comm, stream,
               {{Signature::Kind::kPair, type, count}, from, nullptr, peer});
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Issue(comm, stream,
               {{Signature::Kind::kPair, type, count}, nullptr, to, peer});
}

}  // extern "C"
// NOLINTEND(readability-i*)

}  // namespace muster::doubles
