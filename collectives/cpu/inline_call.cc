#include "collectives/cpu/inline_call.h"

#include <utility>

#include "collectives/kernels/fold.h"
#include "collectives/kernels/identity.h"

namespace muster::collectives {
namespace {

void Reduce(const GroupView& view, const Call& call, const Pass& pass,
            const Block& block, std::byte* output) {
  Operands operands;
  for (int worker = 0; worker < view.num_workers(); ++worker) {
    for (const int rank : view.RanksOn(worker)) {
      if (rank >= block.operands) break;
      operands.push_back(
          {.worker = worker, .bytes = block.from.Extract(*call.inputs[rank])});
    }
  }
  if (operands.empty())
    operands.push_back(
        {.bytes = Identities(pass.kernel->input, pass.op, block.length)});
  FoldInto(*pass.kernel, operands, block.operands, block.to, {output});
}

}  // namespace

Bytes RunInline(const GroupView& view, const Call& call, const Plan& plan,
                int rank, int64_t size) {
  Buffer output = Buffer::Allocate(size);
  for (const Pass& pass : plan) {
    for (const Block& block : pass.blocks) {
      if (block.target != kAll && block.target != rank) continue;
      if (block.source == kAll) {
        Reduce(view, call, pass, block, output.data);
      } else {
        block.to.Spread(block.from.Extract(*call.inputs[block.source]),
                        output.data);
      }
    }
  }
  return std::move(output).Seal();
}

}  // namespace muster::collectives
