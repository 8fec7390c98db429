#include "collectives/nccl/nccl_library.h"

#include <nccl.h>

#include <cstring>

#include "collectives/base/status_macros.h"
#include "collectives/cuda/shared_library.h"

namespace muster::collectives {
namespace {

// Before it, a thread could have only one non-blocking group under way.
constexpr int kLeastNcclVersion = NCCL_VERSION(2, 27, 3);

struct NcclSymbols {
  SharedLibrary library = OpenGpuLibrary({"libnccl.so.2"});
  MUSTER_IMPORT(library, ncclAllGather);
  MUSTER_IMPORT(library, ncclAllReduce);
  MUSTER_IMPORT(library, ncclBroadcast);
  MUSTER_IMPORT(library, ncclCommAbort);
  MUSTER_IMPORT(library, ncclCommGetAsyncError);
  MUSTER_IMPORT(library, ncclCommInitRankConfig);
  MUSTER_IMPORT(library, ncclGetErrorString);
  MUSTER_IMPORT(library, ncclGetUniqueId);
  MUSTER_IMPORT(library, ncclGetVersion);
  MUSTER_IMPORT(library, ncclGroupEnd);
  MUSTER_IMPORT(library, ncclGroupStart);
  MUSTER_IMPORT(library, ncclRecv);
  MUSTER_IMPORT(library, ncclReduce);
  MUSTER_IMPORT(library, ncclReduceScatter);
  MUSTER_IMPORT(library, ncclSend);
};

// engine_choice.cc keeps the others from coming here, and NCCL refuses them.
ncclDataType_t NcclTypeOf(DType dtype) {
  switch (dtype) {
    case DType::kInt8:
      return ncclInt8;
    case DType::kInt32:
      return ncclInt32;
    case DType::kInt64:
      return ncclInt64;
    case DType::kUInt8:
      return ncclUint8;
    case DType::kUInt32:
      return ncclUint32;
    case DType::kUInt64:
      return ncclUint64;
    case DType::kFloat16:
      return ncclFloat16;
    case DType::kBFloat16:
      return ncclBfloat16;
    case DType::kFloat32:
      return ncclFloat32;
    case DType::kFloat64:
      return ncclFloat64;
    default:
      return ncclNumTypes;
  }
}

ncclRedOp_t NcclReductionOf(ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum:
      return ncclSum;
    case ReduceOp::kMean:
      return ncclAvg;
    case ReduceOp::kProd:
      return ncclProd;
    case ReduceOp::kMin:
      return ncclMin;
    case ReduceOp::kMax:
      return ncclMax;
    default:
      return ncclNumOps;
  }
}

class NcclRuntime final : public Nccl, private NcclSymbols {
 public:
  absl::Status Initialize() {
    if (!library.status().ok()) return library.status();
    if (ncclGetVersion(&version_) == ncclSuccess &&
        version_ >= kLeastNcclVersion) {
      return absl::OkStatus();
    }
    return absl::FailedPreconditionError(
        absl::StrCat("libnccl.so.2 has the version code ", version_,
                     ", and 2.27.3 is needed"));
  }

  int version() const override { return version_; }

  absl::StatusOr<std::string> CreateId() const override {
    ncclUniqueId id = {};
    MUSTER_RETURN_IF_ERROR(Check("ncclGetUniqueId", ncclGetUniqueId(&id)));
    return std::string(id.internal, sizeof(id.internal));
  }

  absl::Status Connect(const Cuda& cuda, const std::string& id, int size,
                       absl::Span<Endpoint> endpoints) const override {
    ncclUniqueId unique = {};
    if (id.size() != sizeof(unique.internal)) {
      return absl::InternalError("NCCL's unique id has the wrong size");
    }
    std::memcpy(unique.internal, id.data(), id.size());
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    absl::Status status = Check("ncclGroupStart", ncclGroupStart());
    for (Endpoint& endpoint : endpoints) {
      status.Update(cuda.With(endpoint.gpu.index, [&] {
        return Check("ncclCommInitRankConfig",
                     ncclCommInitRankConfig(&endpoint.comm, size, unique,
                                            endpoint.rank, &config));
      }));
    }
    status.Update(Check("ncclGroupEnd", ncclGroupEnd()));
    return status;
  }

  // NCCL makes some calls on the current device, such as a lone rank's.
  absl::Status Launch(const Cuda& cuda,
                      absl::Span<const Work> work) const override {
    return cuda.With(work.front().endpoint->gpu.index, [&] {
      absl::Status status = Check("ncclGroupStart", ncclGroupStart());
      for (const Work& each : work) {
        status.Update(
            cuda.With(each.endpoint->gpu.index, [&] { return Issue(each); }));
      }
      status.Update(Check("ncclGroupEnd", ncclGroupEnd()));
      return status;
    });
  }

  absl::StatusOr<bool> IsReady(const Endpoint& endpoint) const override {
    ncclResult_t state = ncclSuccess;
    absl::Status status = Check("ncclCommGetAsyncError",
                                ncclCommGetAsyncError(endpoint.comm, &state));
    status.Update(Check("NCCL", state));
    if (!status.ok()) return status;
    return state == ncclSuccess;
  }

  void Abort(const Endpoint& endpoint) const override {
    ncclCommAbort(endpoint.comm);
  }

 private:
  absl::Status Check(const char* name, ncclResult_t result) const {
    if (result == ncclSuccess || result == ncclInProgress)
      return absl::OkStatus();
    return absl::InternalError(
        absl::StrCat(name, " failed: ", ncclGetErrorString(result)));
  }

  absl::Status Issue(const Work& work) const {
    absl::Status status;
    for (const NcclOp& op : work.ops) status.Update(Issue(*work.endpoint, op));
    return status;
  }

  absl::Status Issue(const Endpoint& endpoint, const NcclOp& op) const {
    const void* const from = PointerTo(op.from);
    void* const to = PointerTo(op.to);
    const auto count = static_cast<size_t>(op.count);
    const ncclDataType_t type = NcclTypeOf(op.dtype);
    const ncclRedOp_t reduction = NcclReductionOf(op.op);
    ncclComm_t comm = endpoint.comm;
    cudaStream_t stream = endpoint.gpu.stream;
    switch (op.kind) {
      case NcclOp::Kind::kAllGather:
        return Check("ncclAllGather",
                     ncclAllGather(from, to, count, type, comm, stream));
      case NcclOp::Kind::kAllReduce:
        return Check("ncclAllReduce", ncclAllReduce(from, to, count, type,
                                                    reduction, comm, stream));
      case NcclOp::Kind::kBroadcast:
        return Check("ncclBroadcast", ncclBroadcast(from, to, count, type,
                                                    op.root, comm, stream));
      case NcclOp::Kind::kReduce:
        return Check("ncclReduce", ncclReduce(from, to, count, type, reduction,
                                              op.root, comm, stream));
      case NcclOp::Kind::kReduceScatter:
        return Check(
            "ncclReduceScatter",
            ncclReduceScatter(from, to, count, type, reduction, comm, stream));
      case NcclOp::Kind::kSend:
        return Check("ncclSend",
                     ncclSend(from, count, type, op.root, comm, stream));
      case NcclOp::Kind::kRecv:
        break;
    }
    return Check("ncclRecv", ncclRecv(to, count, type, op.root, comm, stream));
  }

  int version_ = 0;
};

}  // namespace

absl::StatusOr<const Nccl*> LoadNccl() {
  // Never destroyed, as a thread may still be in Abort when main returns.
  static auto* const runtime = new NcclRuntime();
  static const auto* const status = new absl::Status(runtime->Initialize());
  if (!status->ok()) return *status;
  return runtime;
}

}  // namespace muster::collectives
