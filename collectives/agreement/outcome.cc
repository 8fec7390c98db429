#include "collectives/agreement/outcome.h"

#include <algorithm>
#include <utility>

#include "collectives/kernels/kernels.h"

namespace muster::collectives {
namespace {

// The results of the dense inputs, before any joining or cutting.
Specs ReducedSpecs(const Descriptor& descriptor) {
  Specs specs(descriptor.inputs.begin(),
              descriptor.inputs.begin() + descriptor.num_dense());
  if (!descriptor.traits().reduces || descriptor.check_only) return specs;
  for (TensorSpec& spec : specs) {
    spec.dtype = FindKernel(spec.dtype, descriptor.op)->output;
  }
  return specs;
}

void Join(const Table& table, Outcome& outcome) {
  for (size_t i = 0; i < outcome.outputs.size(); ++i) {
    TensorSpec& output = outcome.outputs[i];
    const int axis = AxisOf(*table[0], output);
    const bool stacks = table[0]->stack;
    if (stacks) output.shape.insert(output.shape.begin() + axis, 0);
    output.shape[axis] = 0;
    for (const auto& descriptor : table) {
      outcome.lengths.push_back(stacks ? 1 : descriptor->inputs[i].shape[axis]);
      output.shape[axis] += outcome.lengths.back();
    }
  }
}

// Each rank gets its part of every cutter's tensors: the root's, the reduced
// ones, or else every rank's in turn.
absl::InlinedVector<Outcome, 1> Cut(const Table& table,
                                    const Descriptor& lead) {
  const auto size = static_cast<int>(table.size());
  absl::InlinedVector<Outcome, 1> outcomes(size, {ReducedSpecs(lead)});
  const bool all_cut = lead.traits().joins;
  for (size_t i = 0; i < lead.inputs.size(); ++i) {
    const int axis = AxisOf(lead, lead.inputs[i]);
    for (Outcome& outcome : outcomes) outcome.outputs[i].shape[axis] = 0;
    for (int cutter = 0; cutter < (all_cut ? size : 1); ++cutter) {
      const std::vector<int64_t> splits =
          SplitsOf(all_cut ? *table[cutter] : lead, i, size);
      for (int rank = 0; rank < size; ++rank) {
        outcomes[rank].outputs[i].shape[axis] += splits[rank];
        if (all_cut) outcomes[rank].lengths.push_back(splits[rank]);
      }
    }
  }
  return outcomes;
}

// Gathering brings each worker every rank's rows. Summing in dense form brings
// it all the dense rows twice: as partial sums, and as the result.
bool IsCheaperDense(const TensorSpec& gathered, const TensorSpec& dense) {
  const absl::StatusOr<int64_t> dense_bytes = CheckedBytes(dense);
  const absl::StatusOr<int64_t> gathered_bytes = CheckedBytes(gathered);
  if (!dense_bytes.ok() || !gathered_bytes.ok()) return dense_bytes.ok();
  return 2 * (*dense_bytes + dense.shape[0]) <
         *gathered_bytes + gathered.shape[0] * SizeOf(DType::kInt64);
}

void AddSparse(const Table& table, Path path, Outcome& outcome) {
  const Descriptor& first = *table[0];
  const bool may_densify =
      path == Path::kPipeline &&
      std::all_of(table.begin(), table.end(), [](const auto& descriptor) {
        return descriptor->can_densify;
      });
  for (size_t pair = 0; pair < first.dense_rows.size(); ++pair) {
    const size_t values = first.num_dense() + 2 * pair + 1;
    TensorSpec gathered = first.inputs[values];
    gathered.shape[0] = 0;
    for (const auto& descriptor : table) {
      gathered.shape[0] += descriptor->inputs[values].shape[0];
    }
    TensorSpec dense = {FindKernel(gathered.dtype, first.op)->accumulator,
                        gathered.shape};
    dense.shape[0] = first.dense_rows[pair];

    const bool densify = may_densify && IsCheaperDense(gathered, dense);
    TensorSpec& result = densify ? dense : gathered;
    outcome.densified.push_back(densify);
    outcome.outputs.push_back(
        {densify ? DType::kBool : DType::kInt64, {result.shape[0]}});
    outcome.outputs.push_back(std::move(result));
  }
}

}  // namespace

absl::InlinedVector<Outcome, 1> OutcomesOf(const Table& table, Path path) {
  const Traits& traits = table[0]->traits();
  const Descriptor& lead = *table[traits.from_root ? table[0]->root : 0];
  if (traits.cuts) return Cut(table, lead);
  if (traits.compares) return {Outcome()};
  // The shapes are equal, but a single outcome would stand for equal values.
  if (traits.scans)
    return absl::InlinedVector<Outcome, 1>(table.size(), {ReducedSpecs(lead)});

  absl::InlinedVector<Outcome, 1> outcomes(traits.to_root ? table.size() : 1);
  Outcome& outcome = outcomes[traits.to_root ? lead.root : 0];
  outcome.outputs = ReducedSpecs(lead);
  if (traits.joins) Join(table, outcome);
  if (!lead.dense_rows.empty()) AddSparse(table, path, outcome);
  for (int rank = 0; rank < std::ssize(table); ++rank) {
    if (table[rank]->vote) outcome.voters.push_back(rank);
  }
  outcome.verdict = outcome.voters.size() == table.size();
  if (outcome.verdict || lead.collective == Collective::kCommit)
    outcome.voters.clear();
  return outcomes;
}

}  // namespace muster::collectives
