#include "collectives/agreement/engine_choice.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "collectives/kernels/kernels.h"

namespace muster::collectives {
namespace {

std::string FormatNcclVersion(int code) {
  return absl::StrCat(code / 10000, ".", code / 100 % 100, ".", code % 100);
}

bool NcclReduces(DType dtype, ReduceOp op) {
  constexpr DType kLacking[] = {DType::kBool, DType::kInt16, DType::kUInt16,
                                DType::kComplex64, DType::kComplex128};
  // NCCL's mean of integers is an integer.
  return op <= ReduceOp::kMax && FindKernel(dtype, op)->output == dtype &&
         std::count(std::begin(kLacking), std::end(kLacking), dtype) == 0;
}

// A program that takes the maximum to look for NaN would never see one.
bool DropsNan(DType dtype, ReduceOp op) {
  return (op == ReduceOp::kMin || op == ReduceOp::kMax) &&
         dtype >= DType::kFloat16;
}

const Descriptor& FirstOf(const Table& table) {
  return **std::find_if(table.begin(), table.end(), [](const auto& descriptor) {
    return descriptor != nullptr;
  });
}

}  // namespace

std::string WhyNotNccl(const GroupView& view) {
  absl::flat_hash_map<absl::string_view, int> ranks_by_gpu;
  const int version = view.members.front().nccl_version;
  for (int rank = 0; rank < view.size(); ++rank) {
    const GroupView::Member& member = view.members[rank];
    const std::string& task = view.workers[member.worker].task;
    if (!member.gpu) return absl::StrCat("rank ", rank, " is on a CPU");
    if (member.nccl_version == 0) return absl::StrCat(task, " has no NCCL");
    if (member.nccl_version != version) {
      return absl::StrCat(
          task, " has NCCL ", FormatNcclVersion(member.nccl_version), ", and ",
          view.workers.front().task, " has ", FormatNcclVersion(version));
    }
    const int first =
        ranks_by_gpu.try_emplace(member.gpu_identity, rank).first->second;
    if (first != rank)
      return absl::StrCat("ranks ", first, " and ", rank, " share one GPU");
  }
  return "";
}

std::string WhyNotNccl(const GroupView& view, const Table& table) {
  if (!view.why_not_nccl.empty()) return view.why_not_nccl;
  for (int rank = 0; rank < view.size(); ++rank) {
    if (table[rank] == nullptr || table[rank]->on_gpu) continue;
    return absl::StrCat("the tensors of rank ", rank,
                        " come through host memory");
  }
  const Descriptor& call = FirstOf(table);
  if (call.traits().scans) return "NCCL has no scan";
  for (size_t i = 0; call.traits().reduces && i < call.num_dense(); ++i) {
    const DType dtype = call.inputs[i].dtype;
    if (!NcclReduces(dtype, call.op)) {
      return absl::StrCat("NCCL lacks the reduction \"", NameOf(call.op),
                          "\" for ", NameOf(dtype));
    }
    if (call.hint != Hint::kNccl && DropsNan(dtype, call.op))
      return "NCCL would drop a NaN";
  }
  return "";
}

bool TakesNccl(const GroupView& view, const Table& table) {
  return view.why_not_nccl.empty() && FirstOf(table).on_gpu &&
         FirstOf(table).hint != Hint::kRing && WhyNotNccl(view, table).empty();
}

}  // namespace muster::collectives
