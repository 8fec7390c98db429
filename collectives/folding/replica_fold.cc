#include "collectives/folding/replica_fold.h"

#include <algorithm>

#include "collectives/kernels/fold.h"

namespace muster::collectives {
namespace {

using Counters = FoldArea::Counters;

int64_t DivideUp(int64_t count, int64_t by) { return (count + by - 1) / by; }

// Where a layout lies in a space, if both are in one piece. Or null.
template <typename Byte>
Byte* PlaceOf(const Layout& layout, Byte* space) {
  if (space == nullptr || !layout.contiguous()) return nullptr;
  return space + layout.regions().front().offset;
}

}  // namespace

int64_t ReplicaFold::Add(Tensors& tensors,
                         absl::Span<const Reduction> reductions) {
  for (const Reduction& reduction : reductions) {
    const Kernel* kernel = FindKernel(reduction.dtype, reduction.op);
    const int64_t length = reduction.from.size() / SizeOf(kernel->input);
    if (length == 0) continue;
    const int64_t unit =
        std::max(SizeOf(kernel->input), SizeOf(kernel->output));
    const int64_t part_bytes =
        std::min(FoldArea::PartBytes(area_.size()), reduction.most_part_bytes);
    const int64_t part_length = std::clamp<int64_t>(
        part_bytes / unit, 1, DivideUp(length, area_.size()));
    const int64_t first_turn = added_;
    added_ += DivideUp(length, part_length * area_.size());
    jobs_.push_back(
        {&tensors, kernel, reduction, length, part_length, first_turn, added_});
  }
  return added_;
}

// The oldest work goes first, while its bytes are in the cache.
bool ReplicaFold::Step() {
  if (collected_ < folded_ && !FindBehind(&Counters::folded, collected_)) {
    Collect();
  } else if (folded_ < staged_ && !FindBehind(&Counters::staged, folded_)) {
    Fold();
  } else if (MayStage()) {
    Stage();
  } else {
    return false;
  }
  return true;
}

// The peer that holds up the oldest turn needs nothing more from this replica
// for it, so no cycle of waits can form.
std::optional<ReplicaFold::Laggard> ReplicaFold::Awaited() const {
  if (idle() || MayStage()) return std::nullopt;
  const std::optional<Laggard> unstaged =
      FindBehind(&Counters::staged, folded_);
  if (folded_ < staged_ && !unstaged) return std::nullopt;
  return collected_ < folded_ ? FindBehind(&Counters::folded, collected_)
                              : unstaged;
}

const ReplicaFold::Job& ReplicaFold::JobOf(int64_t turn) const {
  return *std::find_if(jobs_.begin(), jobs_.end(),
                       [turn](const Job& job) { return turn < job.end_turn; });
}

Layout ReplicaFold::PartOf(const Job& job, int64_t turn, int folder,
                           const Layout& whole, DType dtype) const {
  const int64_t part = (turn - job.first_turn) * area_.size() + folder;
  const int64_t begin = std::min(part * job.part_length, job.length);
  const int64_t end = std::min(begin + job.part_length, job.length);
  return whole.Slice(begin * SizeOf(dtype), end * SizeOf(dtype));
}

std::optional<ReplicaFold::Laggard> ReplicaFold::FindBehind(
    Counter counter, int64_t turn) const {
  for (int rank = 0; rank < area_.size(); ++rank) {
    const Counters& theirs = area_.CountersOf(rank);
    const uint32_t steps = theirs.steps;
    if (theirs.*counter <= turn) return Laggard{rank, steps};
  }
  return std::nullopt;
}

void ReplicaFold::Stage() {
  const Job& job = JobOf(staged_);
  for (int folder = 0; folder < area_.size(); ++folder) {
    if (folder == rank_) continue;
    job.tensors->Read(
        PartOf(job, staged_, folder, job.reduction.from, job.kernel->input),
        area_.Part(rank_, staged_, folder));
  }
  Publish(&Counters::staged, ++staged_);
}

void ReplicaFold::Fold() {
  const Job& job = JobOf(folded_);
  const Kernel& kernel = *job.kernel;
  const Layout from =
      PartOf(job, folded_, rank_, job.reduction.from, kernel.input);
  const Layout to =
      PartOf(job, folded_, rank_, job.reduction.to, kernel.output);
  if (from.size() == 0) return Publish(&Counters::folded, ++folded_);

  const std::byte* own = PlaceOf(from, job.tensors->input());
  if (own == nullptr) {
    packed_.resize(FoldArea::PartBytes(area_.size()));
    job.tensors->Read(from, packed_.data());
    own = packed_.data();
  }
  Operands operands;
  for (int owner = 0; owner < area_.size(); ++owner) {
    const std::byte* part =
        owner == rank_ ? own : area_.Part(owner, folded_, rank_);
    operands.push_back(
        {.bytes = {{part, static_cast<size_t>(from.size())}, nullptr}});
  }
  const int64_t count = from.size() / SizeOf(kernel.input);
  std::byte* const result = area_.Part(rank_, folded_, rank_);
  if (std::byte* output = PlaceOf(to, job.tensors->output())) {
    FoldFinal(kernel, operands, count, area_.size(), {result, output});
  } else {
    FoldFinal(kernel, operands, count, area_.size(), {result});
    job.tensors->Write(result, to);
  }
  Publish(&Counters::folded, ++folded_);
}

void ReplicaFold::Collect() {
  const Job& job = jobs_.front();
  for (int folder = 0; folder < area_.size(); ++folder) {
    if (folder == rank_) continue;
    job.tensors->Write(
        area_.Part(folder, collected_, folder),
        PartOf(job, collected_, folder, job.reduction.to, job.kernel->output));
  }
  if (++collected_ == job.end_turn) jobs_.pop_front();
}

void ReplicaFold::Publish(Counter counter, int64_t value) {
  Counters& own = area_.CountersOf(rank_);
  own.*counter = value;
  ++own.steps;
}

}  // namespace muster::collectives
