#include "collectives/plan.h"

#include <algorithm>
#include <utility>

namespace muster::collectives {
namespace {

// The indices [begin, begin + length) along `axis` of a tensor that starts at
// `offset`: one run for each index of the dimensions before the axis.
Region Slab(const TensorSpec& spec, int64_t offset, int axis, int64_t begin,
            int64_t length) {
  int64_t outer = 1;
  int64_t inner = SizeOf(spec.dtype);
  for (int i = 0; i < static_cast<int>(spec.shape.size()); ++i) {
    if (i < axis) outer *= spec.shape[i];
    if (i > axis) inner *= spec.shape[i];
  }
  return {.offset = offset + begin * inner,
          .run = length * inner,
          .count = outer,
          .stride = spec.shape[axis] * inner};
}

// One block per rank: its whole input, bound for its slab of each output.
Pass PlanGather(const Roster& roster, const Table& table,
                const Outcome& outcome) {
  const Descriptor& first = *table[0];
  Pass pass;
  pass.blocks.reserve(roster.size());
  int64_t longest = 0;
  for (int rank = 0; rank < roster.size(); ++rank) {
    const int64_t bytes = BytesOf(table[rank]->inputs);
    longest = std::max(longest, bytes);
    pass.blocks.push_back({.source = rank,
                           .from = Layout(0, bytes),
                           .length = bytes,
                           .home = roster.members[rank].worker});
  }
  int64_t offset = 0;
  auto length = outcome.lengths.begin();
  for (const TensorSpec& output : outcome.outputs) {
    int64_t begin = 0;
    for (Block& block : pass.blocks) {
      block.to.Append(
          Slab(output, offset, AxisOf(first, output), begin, *length));
      begin += *length++;
    }
    offset += BytesOf(output);
  }
  if (first.padded) {
    for (Block& block : pass.blocks) block.length = longest;
  }
  return pass;
}

// One pass per dtype, with one block that runs through all tensors of it.
Plan PlanReduction(const Descriptor& first, const Outcome& outcome) {
  Plan plan;
  int64_t input_offset = 0;
  int64_t output_offset = 0;
  for (size_t i = 0; i < first.inputs.size(); ++i) {
    const Kernel* kernel = FindKernel(first.inputs[i].dtype, first.op);
    auto pass = std::find_if(plan.begin(), plan.end(), [&](const Pass& other) {
      return other.kernel == kernel;
    });
    if (pass == plan.end()) {
      pass = plan.insert(pass, {.kernel = kernel, .blocks = {Block()}});
    }
    const int64_t input_bytes = BytesOf(first.inputs[i]);
    const int64_t output_bytes = BytesOf(outcome.outputs[i]);
    Block& block = pass->blocks.front();
    block.from.Append({input_offset, input_bytes});
    block.to.Append({output_offset, output_bytes});
    block.length += input_bytes / pass->input_unit();
    input_offset += input_bytes;
    output_offset += output_bytes;
  }
  return plan;
}

// Cuts a pass's only block into one for each worker, so that all carry an equal
// share. The cuts fall on multiples of 64 units, and so between cache lines.
void ShareOut(Pass& pass, int workers) {
  constexpr int64_t kGrain = 64;
  const Block whole = std::move(pass.blocks.front());
  const int64_t grains = (whole.length + kGrain - 1) / kGrain;
  const auto cut = [&](int64_t worker) {
    return std::min(whole.length, grains * worker / workers * kGrain);
  };
  pass.blocks.clear();
  for (int worker = 0; worker < workers; ++worker) {
    const int64_t begin = cut(worker);
    const int64_t end = cut(worker + 1);
    pass.blocks.push_back({.source = whole.source,
                           .from = whole.from.Slice(begin * pass.input_unit(),
                                                    end * pass.input_unit()),
                           .target = whole.target,
                           .to = whole.to.Slice(begin * pass.output_unit(),
                                                end * pass.output_unit()),
                           .length = end - begin,
                           .home = worker});
  }
}

}  // namespace

Plan MakePlan(const Roster& roster, const Table& table, const Outcome& outcome,
              Path path) {
  const Descriptor& first = *table[0];
  Plan plan;
  if (first.traits().joins) plan.push_back(PlanGather(roster, table, outcome));
  if (first.traits().reduces) {
    plan = PlanReduction(first, outcome);
    if (path == Path::kLane) {
      for (Pass& pass : plan) ShareOut(pass, roster.num_workers());
    }
  }
  for (Pass& pass : plan) {
    pass.ring = first.hint == Hint::kRing;
    std::erase_if(pass.blocks,
                  [](const Block& block) { return block.length == 0; });
  }
  plan.erase(
      std::remove_if(plan.begin(), plan.end(),
                     [](const Pass& pass) { return pass.blocks.empty(); }),
      plan.end());
  return plan;
}

Schedule ScheduleOf(const Roster& roster, const Pass& pass) {
  const auto worker_of = [&](int rank) {
    return rank == kAll ? kAll : roster.members[rank].worker;
  };
  std::vector<Route> routes;
  routes.reserve(pass.blocks.size());
  for (const Block& block : pass.blocks) {
    routes.push_back(
        {worker_of(block.source), block.home, worker_of(block.target)});
  }
  return pass.ring ? RingSchedule(roster.num_workers(), routes)
                   : DirectSchedule(roster.num_workers(), routes);
}

}  // namespace muster::collectives
