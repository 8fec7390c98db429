#include "collectives/plan/plan.h"

#include <algorithm>
#include <utility>

namespace muster::collectives {
namespace {

// Walks over tensors that lie one after another, as a call's inputs or outputs
// do.
class Cursor {
 public:
  explicit Cursor(int64_t offset = 0) : offset_(offset) {}

  int64_t offset() const { return offset_; }

  // Passes a tensor, and returns all of it.
  Region Whole(const TensorSpec& spec) {
    const int64_t bytes = BytesOf(spec);
    return {std::exchange(offset_, offset_ + bytes), bytes};
  }

  // Passes a tensor, and calls take(i, region) for its slabs of lengths[i]
  // along `axis`. A slab has one run for each index of the dimensions before
  // the axis.
  template <typename Take>
  void Slabs(const TensorSpec& spec, int axis,
             absl::Span<const int64_t> lengths, Take take) {
    int64_t outer = 1;
    int64_t inner = SizeOf(spec.dtype);
    for (int i = 0; i < static_cast<int>(spec.shape.size()); ++i) {
      if (i < axis) outer *= spec.shape[i];
      if (i > axis) inner *= spec.shape[i];
    }
    int64_t offset = Whole(spec).offset;
    for (size_t i = 0; i < lengths.size(); ++i) {
      take(i,
           Region{offset, lengths[i] * inner, outer, spec.shape[axis] * inner});
      offset += lengths[i] * inner;
    }
  }

 private:
  int64_t offset_;
};

class Planner {
 public:
  Planner(const GroupView& view, const Table& table, const Agreement& agreement)
      : view_(view),
        table_(table),
        agreement_(agreement),
        traits_(table[0]->traits()),
        lead_(*table[traits_.from_root ? table[0]->root : 0]),
        target_(traits_.to_root ? lead_.root : kAll),
        size_(view.size()) {}

  Plan Make() && {
    if (traits_.scans) {
      PlanScan();
    } else if (traits_.reduces) {
      traits_.cuts ? PlanReduceScatter() : PlanReduction();
    } else if (traits_.cuts) {
      PlanExchange();
    } else if (traits_.joins) {
      PlanGather();
    } else if (traits_.from_root) {
      PlanBroadcast();
    }
    for (Pass& pass : plan_) {
      pass.op = lead_.op;
      pass.ring = lead_.hint == Hint::kRing && !traits_.scans;
      std::erase_if(pass.blocks,
                    [](const Block& block) { return block.length == 0; });
    }
    plan_.erase(
        std::remove_if(plan_.begin(), plan_.end(),
                       [](const Pass& pass) { return pass.blocks.empty(); }),
        plan_.end());
    return std::move(plan_);
  }

 private:
  int WorkerOf(int rank) const { return view_.members[rank].worker; }
  const Outcome& outcome() const {
    return agreement_.For(target_ == kAll ? 0 : target_);
  }

  Block Moving(int source, Layout from, int target, Layout to) const {
    const int64_t length = from.size();
    return {source,        std::move(from), target,
            std::move(to), length,          WorkerOf(source)};
  }

  // Each rank's whole input goes to its slab of each output.
  void PlanGather() {
    std::vector<Block>& blocks = plan_.emplace_back().blocks;
    blocks.reserve(size_);
    int64_t longest = 0;
    for (int rank = 0; rank < size_; ++rank) {
      blocks.push_back(
          Moving(rank, {0, InputBytesOf(*table_[rank])}, target_, {}));
      longest = std::max(longest, blocks.back().length);
    }
    JoinInto(outcome(),
             [&](size_t rank) -> Layout& { return blocks[rank].to; });
    if (!lead_.padded) return;
    for (Block& block : blocks) block.length = longest;
  }

  template <typename LayoutOf>
  void JoinInto(const Outcome& joined, LayoutOf layout_of) const {
    Cursor cursor;
    for (size_t i = 0; i < joined.outputs.size(); ++i) {
      cursor.Slabs(joined.outputs[i], AxisOf(lead_, lead_.inputs[i]),
                   absl::MakeSpan(joined.lengths).subspan(i * size_, size_),
                   [&](size_t rank, const Region& slab) {
                     layout_of(rank).Append(slab);
                   });
    }
  }

  // The root sends each other worker a share, which that one passes to the
  // rest.
  void PlanBroadcast() {
    const Layout whole(0, InputBytesOf(lead_));
    Pass& pass = plan_.emplace_back();
    pass.blocks.push_back(Moving(lead_.root, whole, kAll, whole));
    if (view_.num_workers() > 2) ShareOut(pass, WorkerOf(lead_.root));
  }

  // One block from each rank that cuts (the root, or all) to each rank.
  void PlanExchange() {
    std::vector<Block>& blocks = plan_.emplace_back().blocks;
    for (int source = 0; source < size_; ++source) {
      if (traits_.from_root && source != lead_.root) continue;
      const Descriptor& cutter = *table_[source];
      std::vector<Layout> parts(size_);
      Cursor cursor;
      for (size_t i = 0; i < cutter.inputs.size(); ++i) {
        cursor.Slabs(
            cutter.inputs[i], AxisOf(cutter, cutter.inputs[i]),
            SplitsOf(cutter, i, size_),
            [&](size_t rank, const Region& slab) { parts[rank].Append(slab); });
      }
      for (int target = 0; target < size_; ++target) {
        const Layout to(0, traits_.joins ? 0 : parts[target].size());
        blocks.push_back(Moving(source, std::move(parts[target]), target, to));
      }
    }
    for (int target = 0; traits_.joins && target < size_; ++target) {
      JoinInto(agreement_.For(target), [&](size_t source) -> Layout& {
        return blocks[source * size_ + target].to;
      });
    }
  }

  // The pass for a kernel, whose blocks run through all tensors that take it.
  Pass& PassFor(const Kernel* kernel, int blocks, bool may_compress = true) {
    const Kernel* codec =
        may_compress && lead_.compression && kernel->input == DType::kFloat32 &&
                view_.num_workers() > 1 && !agreement_.small &&
                agreement_.path != Path::kNccl
            ? FindKernel(*lead_.compression, ReduceOp::kSum)
            : nullptr;
    for (Pass& pass : plan_) {
      if (pass.kernel == kernel && pass.codec == codec) return pass;
    }
    Pass& pass = plan_.emplace_back();
    pass.kernel = kernel;
    pass.codec = codec;
    pass.blocks.resize(blocks, {.target = target_, .operands = size_});
    return pass;
  }

  static void Extend(Pass& pass, size_t block, const Region& from,
                     const Region& to) {
    pass.blocks[block].from.Append(from);
    pass.blocks[block].to.Append(to);
    pass.blocks[block].length += from.size() / pass.input_unit();
  }

  // Each rank's part is reduced at its own worker.
  void PlanReduceScatter() {
    Cursor input;
    std::vector<Cursor> outputs(size_);
    for (size_t i = 0; i < lead_.inputs.size(); ++i) {
      const TensorSpec& spec = lead_.inputs[i];
      Pass& pass = PassFor(FindKernel(spec.dtype, lead_.op), size_);
      input.Slabs(spec, AxisOf(lead_, spec), SplitsOf(lead_, i, size_),
                  [&](int rank, const Region& slab) {
                    Extend(
                        pass, rank, slab,
                        outputs[rank].Whole(agreement_.For(rank).outputs[i]));
                    pass.blocks[rank].target = rank;
                    pass.blocks[rank].home = WorkerOf(rank);
                  });
    }
  }

  // Each rank's result is reduced at its own worker.
  void PlanScan() {
    Cursor input;
    Cursor output;
    for (size_t i = 0; i < lead_.inputs.size(); ++i) {
      Pass& pass = PassFor(FindKernel(lead_.inputs[i].dtype, lead_.op), size_);
      const Region from = input.Whole(lead_.inputs[i]);
      const Region to = output.Whole(outcome().outputs[i]);
      for (int rank = 0; rank < size_; ++rank) {
        Extend(pass, rank, from, to);
        pass.blocks[rank].target = rank;
        pass.blocks[rank].home = WorkerOf(rank);
        pass.blocks[rank].operands = lead_.exclusive ? rank : rank + 1;
      }
    }
  }

  // Outcome::densified says how sparse tensors lie in the input.
  void PlanReduction() {
    Cursor input;
    Cursor output;
    std::vector<Layout> gathered(lead_.dense_rows.empty() ? 0 : size_);
    for (size_t i = 0; i < lead_.inputs.size(); ++i) {
      const TensorSpec& result = outcome().outputs[i];
      if (i < lead_.num_dense()) {
        Extend(PassFor(FindKernel(lead_.inputs[i].dtype, lead_.op), 1), 0,
               input.Whole(lead_.inputs[i]), output.Whole(result));
      } else if (outcome().densified[(i - lead_.num_dense()) / 2]) {
        Extend(PassFor(FindKernel(result.dtype, ReduceOp::kSum), 1,
                       /*may_compress=*/false),
               0, input.Whole(result), output.Whole(result));
      } else {
        for (int rank = 0; rank < size_; ++rank) {
          gathered[rank].Append(output.Whole(table_[rank]->inputs[i]));
        }
      }
    }
    for (Pass& pass : plan_) ShareOut(pass, kNobody);
    if (gathered.empty()) return;
    std::vector<Block>& blocks = plan_.emplace_back().blocks;
    for (int rank = 0; rank < size_; ++rank) {
      blocks.push_back(Moving(rank, {input.offset(), gathered[rank].size()},
                              kAll, gathered[rank]));
    }
  }

  // Cuts a pass's only block into one for each worker but `spared`, so that all
  // carry an equal share. The cuts fall on multiples of 64 units, and so
  // between cache lines. Inputs that are on every worker already need no
  // sharing, and NCCL does its own.
  void ShareOut(Pass& pass, int spared) const {
    if (agreement_.path != Path::kPipeline) return;
    constexpr int64_t kGrain = 64;
    const Block whole = std::move(pass.blocks.front());
    const int64_t grains = (whole.length + kGrain - 1) / kGrain;
    const int shares = view_.num_workers() - (spared == kNobody ? 0 : 1);
    const auto cut = [&](int64_t share) {
      return std::min(whole.length, grains * share / shares * kGrain);
    };
    pass.blocks.clear();
    for (int share = 0; share < shares; ++share) {
      const int64_t begin = cut(share);
      const int64_t end = cut(share + 1);
      pass.blocks.push_back(
          {.source = whole.source,
           .from = whole.from.Slice(begin * pass.input_unit(),
                                    end * pass.input_unit()),
           .target = whole.target,
           .to = whole.to.Slice(begin * pass.output_unit(),
                                end * pass.output_unit()),
           .length = end - begin,
           .home = spared != kNobody && share >= spared ? share + 1 : share,
           .operands = whole.operands});
    }
  }

  const GroupView& view_;
  const Table& table_;
  const Agreement& agreement_;
  const Traits& traits_;
  // The root's descriptor if only its input is read, and otherwise any.
  const Descriptor& lead_;
  const int target_;
  const int size_;
  Plan plan_;
};

}  // namespace

Plan MakePlan(const GroupView& view, const Table& table,
              const Agreement& agreement) {
  return Planner(view, agreement.adapted.empty() ? table : agreement.adapted,
                 agreement)
      .Make();
}

Plan MakeSendPlan(const GroupView& view, int from, int to, int64_t bytes) {
  const Layout whole(0, bytes);
  Plan plan(1);
  plan[0].blocks.push_back(
      {from, whole, to, whole, bytes, view.members[from].worker});
  return plan;
}

Schedule ScheduleOf(const GroupView& view, const Pass& pass) {
  const auto worker_of = [&](int rank) {
    return rank == kAll ? kAll : view.members[rank].worker;
  };
  std::vector<Route> routes;
  routes.reserve(pass.blocks.size());
  for (const Block& block : pass.blocks) {
    Route& route = routes.emplace_back(
        Route{worker_of(block.source), block.home, worker_of(block.target)});
    if (block.source != kAll || block.operands == view.size()) continue;
    for (const GroupView::Worker& worker : view.workers)
      route.lacks_part.push_back(block.CountOperands(worker.ranks) == 0);
  }
  return pass.ring ? RingSchedule(view.num_workers(), routes)
                   : DirectSchedule(view.num_workers(), routes);
}

}  // namespace muster::collectives
