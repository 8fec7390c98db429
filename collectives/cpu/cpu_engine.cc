#include "collectives/cpu/cpu_engine.h"

#include <utility>
#include <variant>

#include "collectives/base/limits.h"

namespace muster::collectives {

void CpuEngine::Add(Call& call, Plan plan,
                    const std::optional<MatchedSend>& send) {
  ++calls_;
  if (!send && folded_.TryAdd(call, plan)) return;
  const std::optional<int64_t> key = call.instance.key;
  if (send) {
    PipelineAt(IdBetween(view_.members[send->from].worker,
                         view_.members[send->to].worker))
        .Add(call, std::move(plan));
  } else if (key && view_.self != 0) {
    unnamed_[*key].push_back({&call, std::move(plan)});
    StartKeyed();
  } else {
    for (int worker = 1; key && worker < view_.num_workers(); ++worker)
      outbox_.SendInGroup(view_, worker, NextKeyed{*key});
    PipelineOf(call.instance).Add(call, std::move(plan));
  }
}

void CpuEngine::StartKeyed() {
  for (; !named_.empty(); named_.pop_front()) {
    const auto waiting = unnamed_.find(named_.front());
    if (waiting == unnamed_.end()) return;
    Planned& next = waiting->second.front();
    PipelineAt(kKeyed).Add(*next.call, std::move(next.plan));
    waiting->second.pop_front();
    if (waiting->second.empty()) unnamed_.erase(waiting);
  }
}

void CpuEngine::Receive(int worker, Frame::Body frame) {
  if (auto* segment = std::get_if<Segment>(&frame)) {
    Pipeline* pipeline = SharedWith(worker, segment->pipeline);
    if (pipeline == nullptr) return;
    pipeline->Receive(worker, std::move(*segment));
    error_.Update(pipeline->error());
  } else if (const auto* credit = std::get_if<Credit>(&frame)) {
    if (Pipeline* pipeline = SharedWith(worker, credit->pipeline))
      pipeline->ReceiveCredit(worker, credit->limit);
  } else if (worker == 0 && named_.size() < kMaxCallsInFlight) {
    named_.push_back(std::get<NextKeyed>(frame).key);
    StartKeyed();
  } else {
    error_.Update(view_.BlameBadFrame(worker, "the turn of no call"));
  }
}

bool CpuEngine::Advance(absl::Time now) {
  if (idle()) return false;
  bool progressed = folded_.has_finished();
  for (auto& [id, pipeline] : pipelines_) {
    progressed |= pipeline.Advance(now);
    error_.Update(pipeline.error());
  }
  return progressed;
}

Call* CpuEngine::TakeFinished() {
  if (Call* call = folded_.TakeFinished()) {
    --calls_;
    return call;
  }
  for (auto next = pipelines_.begin(); !idle() && next != pipelines_.end();
       ++next) {
    Call* call = next->second.TakeFinished();
    if (call == nullptr) continue;
    --calls_;
    return call;
  }
  return nullptr;
}

Pipeline& CpuEngine::PipelineAt(int id) {
  return pipelines_.try_emplace(id, id, view_, outbox_, pool_).first->second;
}

Pipeline* CpuEngine::SharedWith(int worker, int id) {
  if (id == kOrdered || id == kKeyed || id == IdBetween(worker, view_.self) ||
      id == IdBetween(view_.self, worker)) {
    return &PipelineAt(id);
  }
  error_.Update(view_.BlameBadFrame(worker, "an unknown pipeline"));
  return nullptr;
}

}  // namespace muster::collectives
