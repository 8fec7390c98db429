#include "collectives/cpu/inline_call.h"

#include <utility>

#include "collectives/kernels/fold.h"

namespace muster::collectives {
namespace {

void Reduce(const GroupView& view, const Call& call, const Kernel& kernel,
            const Block& block, std::byte* output) {
  Operands operands;
  for (int rank = 0; rank < view.size(); ++rank) {
    operands.push_back({.worker = view.members[rank].worker,
                        .bytes = block.from.Extract(*call.inputs[rank])});
  }
  FoldInto(kernel, operands, view.size(), block.to, {output});
}

}  // namespace

Bytes RunInline(const GroupView& view, const Call& call, const Plan& plan,
                int rank, int64_t size) {
  Buffer output = Buffer::Allocate(size);
  for (const Pass& pass : plan) {
    for (const Block& block : pass.blocks) {
      if (block.target != kAll && block.target != rank) continue;
      if (block.source == kAll) {
        Reduce(view, call, *pass.kernel, block, output.data);
      } else {
        block.to.Spread(block.from.Extract(*call.inputs[block.source]),
                        output.data);
      }
    }
  }
  return std::move(output).Seal();
}

}  // namespace muster::collectives
