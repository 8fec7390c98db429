#include "collectives/inline_call.h"

#include <utility>

#include "collectives/fold.h"

namespace muster::collectives {
namespace {

void Reduce(const Roster& roster, const Call& call, const Kernel& kernel,
            const Block& block, std::byte* output) {
  Operands operands;
  for (int rank = 0; rank < roster.size(); ++rank) {
    operands.push_back({.worker = roster.members[rank].worker,
                        .bytes = block.from.Extract(*call.inputs[rank])});
  }
  FoldInto(kernel, operands, roster.size(), block.to, {output});
}

}  // namespace

Bytes RunInline(const Roster& roster, const Call& call, const Plan& plan,
                int rank, int64_t size) {
  Buffer output = Buffer::Allocate(size);
  for (const Pass& pass : plan) {
    for (const Block& block : pass.blocks) {
      if (block.target != kAll && block.target != rank) continue;
      if (block.source == kAll) {
        Reduce(roster, call, *pass.kernel, block, output.data);
      } else {
        block.to.Spread(block.from.Extract(*call.inputs[block.source]),
                        output.data);
      }
    }
  }
  return std::move(output).Seal();
}

}  // namespace muster::collectives
