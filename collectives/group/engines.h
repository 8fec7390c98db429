// One group's engines. A GroupState owns them, and only its thread may call
// them.

#pragma once

#include <memory>
#include <optional>

#include "collectives/cpu/cpu_engine.h"
#include "collectives/engine/engine.h"

namespace muster::collectives {

class Engines {
 public:
  // All four must outlive it.
  Engines(const GroupView& view, Outbox& outbox, ThreadPool& pool,
          const EngineFactory& make_nccl)
      : view_(view), outbox_(outbox), pool_(pool), make_nccl_(make_nccl) {
    Abort();
  }

  CpuEngine& cpu() { return *cpu_; }
  // NCCL's is made when it is first asked for, which needs a view that allows
  // it.
  Engine& Get(EngineKind kind) {
    if (kind == EngineKind::kCpu) return *cpu_;
    if (nccl_ == nullptr) nccl_ = make_nccl_(view_, outbox_);
    return *nccl_;
  }
  bool has_nccl() const { return nccl_ != nullptr; }
  // Those that have been made.
  template <typename Visit>
  void ForEach(Visit visit) {
    visit(*cpu_);
    if (nccl_ != nullptr) visit(*nccl_);
  }

  // Drops all their work.
  void Abort() {
    nccl_.reset();
    cpu_.emplace(view_, outbox_, pool_);
  }

 private:
  const GroupView& view_;
  Outbox& outbox_;
  ThreadPool& pool_;
  const EngineFactory& make_nccl_;
  std::optional<CpuEngine> cpu_;
  std::unique_ptr<Engine> nccl_;
};

}  // namespace muster::collectives
