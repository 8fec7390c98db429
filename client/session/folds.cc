#include "client/session/folds.h"

#include <sys/mman.h>

#include <algorithm>
#include <cfenv>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "cluster/spec/stall_clock.h"
#include "collectives/base/status_macros.h"
#include "collectives/folding/replica_fold.h"
#include "proto/shm/local_channel.h"

namespace muster::client {
namespace {

using collectives::FoldArea;
using collectives::Layout;
using collectives::Reduction;
using collectives::ReplicaFold;

// A replica fills up to 1 MiB of each.
constexpr size_t kMostAreas = 64;
// After this many, the replies and other threads get their turn.
constexpr int kMostStepsAtOnce = 6;
constexpr absl::Duration kReportPeriod = absl::Milliseconds(30);

// The bits must not depend on how the program has set its thread's rounding,
// flushing or traps.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&programs_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;
  ~DefaultArithmetic() { std::fesetenv(&programs_); }

 private:
  std::fenv_t programs_ = {};
};

absl::StatusOr<Reduction> Decode(const v1::Fold::Reduction& message,
                                 const CallTensors& tensors) {
  Reduction reduction = {.dtype = static_cast<DType>(message.dtype()),
                         .op = static_cast<ReduceOp>(message.op()),
                         .most_part_bytes = message.most_part_bytes()};
  MUSTER_ASSIGN_OR_RETURN(reduction.from,
                          LayoutOf(message.input(), tensors.inputs.size()));
  MUSTER_ASSIGN_OR_RETURN(reduction.to,
                          LayoutOf(message.output(), tensors.outputs.size()));
  const collectives::Kernel* kernel =
      v1::DType_IsValid(message.dtype()) && v1::ReduceOp_IsValid(message.op())
          ? collectives::FindKernel(reduction.dtype, reduction.op)
          : nullptr;
  if (kernel == nullptr || reduction.from.size() / SizeOf(kernel->input) !=
                               reduction.to.size() / SizeOf(kernel->output)) {
    return absl::InternalError("the daemon asked for an impossible reduction");
  }
  return reduction;
}

}  // namespace

class Folds::FoldedCall final : public ReplicaFold::Tensors {
 public:
  explicit FoldedCall(Call& its_call)
      : call(its_call),
        input_(call.tensors().inputs.contiguous_data()),
        output_(
            const_cast<std::byte*>(call.tensors().outputs.contiguous_data())) {}

  void Read(const Layout& input, std::byte* stream) override {
    call.tensors().inputs.ReadAll(input, stream);
  }
  void Write(const std::byte* stream, const Layout& output) override {
    call.tensors().outputs.WriteAll(stream, output);
  }
  const std::byte* input() const override { return input_; }
  std::byte* output() const override { return output_; }

  Call& call;
  int64_t first_turn = 0;
  int64_t end_turn = 0;

 private:
  const std::byte* const input_;
  std::byte* const output_;
};

class Folds::Area {
 public:
  // Null if it cannot be mapped.
  static std::unique_ptr<Area> Map(int memfd, int size, int rank) {
    if (size < 2 || size > FoldArea::kMostReplicas || rank < 0 ||
        rank >= size || proto::SealedSize(memfd) != FoldArea::BytesFor(size)) {
      return nullptr;
    }
    auto area = std::make_unique<Area>(memfd, size, rank);
    const int64_t region = FoldArea::RegionBytes(size);
    const bool is_mapped = area->mapping_.data() != nullptr &&
                           area->mapping_.ProtectAllBut(rank * region, region);
    if (!is_mapped) return nullptr;
    // A forked child would keep the memory, and has no use for it.
    madvise(area->mapping_.data(), area->mapping_.size(), MADV_DONTFORK);
    return area;
  }

  Area(int memfd, int size, int rank)
      : mapping_(memfd, FoldArea::BytesFor(size)),
        layout_(mapping_.data(), size),
        rank_(rank),
        fold_(layout_, rank) {}

  bool idle() const { return calls_.empty(); }
  bool Has(const Call& call) const {
    return std::ranges::any_of(
        calls_, [&](const FoldedCall& each) { return &each.call == &call; });
  }

  void Add(Call& call, absl::Span<const Reduction> reductions) {
    FoldedCall& added = calls_.emplace_back(call);
    added.first_turn = fold_.added();
    added.end_turn = fold_.Add(added, reductions);
  }

  void Advance() {
    if (fold_.Awaited()) return;
    const DefaultArithmetic arithmetic;
    for (int steps = 0; steps < kMostStepsAtOnce && fold_.Step(); ++steps) {
      for (int rank = 0; rank < layout_.size(); ++rank) {
        if (layout_.CountersOf(rank).asleep == 0) continue;
        proto::WakeAllOn(layout_.CountersOf(rank_).steps);
        break;
      }
    }
  }

  const Call* TakeFinished() {
    if (idle()) return nullptr;
    FoldedCall& oldest = calls_.front();
    Call& call = oldest.call;
    if (fold_.collected() < oldest.end_turn) {
      call.NoteProgress(fold_.collected() - oldest.first_turn,
                        oldest.end_turn - oldest.first_turn);
      return nullptr;
    }
    calls_.pop_front();
    return &call;
  }

  std::optional<PeerStep> Awaited() const {
    const std::optional<ReplicaFold::Laggard> laggard = fold_.Awaited();
    if (!laggard) return std::nullopt;
    return PeerStep{&layout_.CountersOf(laggard->rank).steps, laggard->steps,
                    &layout_.CountersOf(rank_).asleep};
  }

 private:
  const proto::Mapping mapping_;
  const FoldArea layout_;
  const int rank_;
  std::deque<FoldedCall> calls_;
  ReplicaFold fold_;
};

Folds::Folds(Connection& connection) : connection_(connection) {}

Folds::~Folds() = default;

void Folds::OnArea(const v1::Area& area) {
  connection_.mutex.AssertHeld();
  busy_.erase(area.id());
  areas_.erase(area.id());
  if (area.size() == 0) return;
  const proto::UniqueFd memory = connection_.TakeArea(area.id());
  if (areas_.size() >= kMostAreas) return;
  std::unique_ptr<Area> mapped =
      Area::Map(memory.get(), area.size(), area.rank());
  if (mapped == nullptr) return;
  areas_[area.id()] = std::move(mapped);
  v1::Request request;
  request.mutable_area_mapped()->set_id(area.id());
  connection_.Send(request);
}

absl::Status Folds::Start(const v1::Fold& fold, Call* call) {
  if (busy_.empty()) reported_ = cluster::MonotonicNow();
  // It is back in place only if the call is added. Without that call's turns,
  // later ones would be folded with the wrong inputs.
  auto entry = areas_.extract(fold.area());
  busy_.erase(fold.area());
  if (call == nullptr || entry.empty())
    return absl::CancelledError("it has given up an earlier call");
  std::vector<Reduction> reductions;
  for (const v1::Fold::Reduction& message : fold.reductions()) {
    MUSTER_ASSIGN_OR_RETURN(reductions.emplace_back(),
                            Decode(message, call->tensors()));
  }
  entry.mapped()->Add(*call, reductions);
  busy_[fold.area()] = entry.mapped().get();
  areas_.insert(std::move(entry));
  return absl::OkStatus();
}

void Folds::Forget(const Call& call) {
  const auto found = std::ranges::find_if(
      busy_, [&](const auto& entry) { return entry.second->Has(call); });
  if (found != busy_.end()) areas_.erase(busy_.extract(found).key());
}

Connection::Work Folds::DoSomeWork() {
  Connection::Work work;
  for (auto next = busy_.begin(); next != busy_.end();) {
    Area& area = *next->second;
    area.Advance();
    while (const Call* finished = area.TakeFinished()) Report(finished);
    if (area.idle()) {
      next = busy_.erase(next);
      continue;
    }
    const std::optional<PeerStep> awaited = area.Awaited();
    work.can_go_on |= !awaited;
    if (!work.awaited) work.awaited = awaited;
    ++next;
  }
  if (!busy_.empty() && cluster::MonotonicNow() - reported_ >= kReportPeriod)
    Report(nullptr);
  return work;
}

void Folds::Report(const Call* finished) {
  connection_.mutex.AssertHeld();
  reported_ = cluster::MonotonicNow();
  v1::Request request;
  v1::Folding& folding = *request.mutable_folding();
  if (finished != nullptr) folding.set_finished(finished->id);
  connection_.Send(request);
}

}  // namespace muster::client
