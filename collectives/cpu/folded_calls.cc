#include "collectives/cpu/folded_calls.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "collectives/cpu/in_place.h"

namespace muster::collectives {

bool FoldedCalls::TryAdd(Call& call, const Plan& plan) {
  if (!Suits(call, plan)) return false;
  if (folders_ == nullptr)
    folders_ = call.participants.front().buffers->OfferArea(call);
  absl::InlinedVector<Reduction, 1> reductions;
  for (const Pass& pass : plan) {
    for (const Block& block : pass.blocks)
      reductions.push_back({pass.kernel->input, pass.op, block.from, block.to,
                            view_.segment_bytes});
  }
  if (folders_ == nullptr || !folders_->Start(call, reductions)) return false;
  calls_.push_back(&call);
  return true;
}

bool FoldedCalls::has_finished() const {
  return !calls_.empty() &&
         std::ranges::all_of(
             calls_.front()->participants,
             [](const auto& each) { return each.buffers->HasFolded(); });
}

Call* FoldedCalls::TakeFinished() {
  if (!has_finished()) return nullptr;
  Call* call = calls_.front();
  calls_.pop_front();
  return call;
}

bool FoldedCalls::Suits(const Call& call, const Plan& plan) const {
  if (view_.num_workers() > 1 || view_.size() < 2 ||
      view_.size() > FoldArea::kMostReplicas) {
    return false;
  }
  const auto is_all_reduce = [this](const Pass& pass) {
    return pass.kernel != nullptr &&
           pass.kernel == FindKernel(pass.kernel->input, pass.op) &&
           std::ranges::all_of(pass.blocks, [this](const Block& block) {
             return block.target == kAll && block.operands == view_.size();
           });
  };
  const auto can_fold = [](const Call::LocalParticipant& participant) {
    return participant.buffers != nullptr && participant.buffers->CanFold();
  };
  // In place, the daemon copies nothing at all.
  return std::ranges::all_of(plan, is_all_reduce) &&
         std::ranges::all_of(call.participants, can_fold) &&
         !InPlaceLength(view_, call, plan.front());
}

}  // namespace muster::collectives
