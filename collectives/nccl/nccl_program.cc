#include "collectives/nccl/nccl_program.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace muster::collectives {
namespace {

class ProgramWriter {
 public:
  // One rank has nothing to reduce, and before 2.29.7 NCCL's average of one can
  // leave elements unwritten.
  ProgramWriter(ReduceOp op, int rank, int size, const GpuTensors& tensors,
                Address scratch)
      : op_(size == 1 ? ReduceOp::kSum : op),
        rank_(rank),
        size_(size),
        tensors_(tensors),
        scratch_(scratch) {}

  NcclProgram Write(const Plan& plan) && {
    for (const Pass& pass : plan) {
      if (pass.kernel != nullptr) {
        Reduce(pass);
      } else if (pass.blocks.front().target != kAll) {
        Exchange(pass);
      } else if (pass.blocks.size() > 1) {
        Gather(pass);
      } else {
        Broadcast(pass.blocks.front());
      }
    }
    return std::move(program_);
  }

 private:
  using Kind = NcclOp::Kind;

  Address Scratch(int64_t bytes) {
    constexpr int64_t kAlignment = 256;
    const Address start = scratch_ + program_.scratch_bytes;
    program_.scratch_bytes +=
        (bytes + kAlignment - 1) / kAlignment * kAlignment;
    return start;
  }

  // Where NCCL can read these bytes of the input, as elements of `unit` bytes.
  Address Source(const Layout& layout, int64_t unit = 1) {
    const std::optional<Address> in_place = tensors_.input.Find(layout);
    if (in_place && *in_place % unit == 0) return *in_place;
    const Address packed = Scratch(layout.size());
    tensors_.input.Collect(layout, packed, program_.before);
    return packed;
  }

  // Where it can write these bytes of the output.
  Address Sink(const Layout& layout, int64_t unit = 1) {
    const std::optional<Address> in_place = tensors_.output.Find(layout);
    if (in_place && *in_place % unit == 0) return *in_place;
    const Address packed = Scratch(layout.size());
    tensors_.output.Spread(packed, layout, program_.after);
    return packed;
  }

  // Whether each rank has a block, all of one size.
  bool IsEven(const Pass& pass) const {
    const int64_t bytes = pass.blocks.front().from.size();
    return std::ssize(pass.blocks) == size_ &&
           std::all_of(pass.blocks.begin(), pass.blocks.end(),
                       [bytes](const Block& block) {
                         return block.from.size() == bytes;
                       });
  }

  static Layout Joined(const Pass& pass, Layout Block::*side) {
    Layout joined;
    for (const Block& block : pass.blocks) {
      for (const Region& region : (block.*side).regions())
        joined.Append(region);
    }
    return joined;
  }

  void Reduce(const Pass& pass) {
    const int64_t unit = pass.input_unit();
    const auto add = [&](Kind kind, const Layout& from, const Block& block) {
      const bool receives = block.target == kAll || block.target == rank_;
      program_.ops.push_back({kind, Source(from, unit),
                              receives ? Sink(block.to, unit) : 0, block.length,
                              block.target, pass.kernel->input, op_});
    };
    if (size_ > 1 && IsEven(pass)) {
      return add(Kind::kReduceScatter, Joined(pass, &Block::from),
                 pass.blocks[rank_]);
    }
    for (const Block& block : pass.blocks) {
      add(block.target == kAll ? Kind::kAllReduce : Kind::kReduce, block.from,
          block);
    }
  }

  // NCCL takes one count for all ranks, so each part lies in a slot as long as
  // the longest. Ranks with nothing to give have a slot, but no block.
  void Gather(const Pass& pass) {
    int64_t longest = 0;
    for (const Block& block : pass.blocks)
      longest = std::max(longest, block.from.size());
    if (IsEven(pass)) {
      program_.ops.push_back({Kind::kAllGather, Source(pass.blocks[rank_].from),
                              Sink(Joined(pass, &Block::to)), longest});
      return;
    }
    const Address slots = Scratch(longest * size_);
    for (const Block& block : pass.blocks) {
      const Address slot = slots + block.source * longest;
      if (block.source == rank_)
        tensors_.input.Collect(block.from, slot, program_.before);
      tensors_.output.Spread(slot, block.to, program_.after);
    }
    program_.ops.push_back(
        {Kind::kAllGather, slots + rank_ * longest, slots, longest});
  }

  void Broadcast(const Block& block) {
    const Address to = Sink(block.to);
    program_.ops.push_back({Kind::kBroadcast,
                            block.source == rank_ ? Source(block.from) : to, to,
                            block.from.size(), block.source});
  }

  void Exchange(const Pass& pass) {
    for (const Block& block : pass.blocks) {
      const int64_t bytes = block.from.size();
      if (bytes == 0) continue;  // Nothing but padding.
      if (block.source == rank_ && block.target == rank_) {
        tensors_.output.Spread(Source(block.from), block.to, program_.after);
      } else if (block.source == rank_) {
        program_.ops.push_back(
            {Kind::kSend, Source(block.from), 0, bytes, block.target});
      } else if (block.target == rank_) {
        program_.ops.push_back(
            {Kind::kRecv, 0, Sink(block.to), bytes, block.source});
      }
    }
  }

  const ReduceOp op_;
  const int rank_;
  const int size_;
  const GpuTensors& tensors_;
  const Address scratch_;
  NcclProgram program_;
};

}  // namespace

NcclProgram MakeNcclProgram(const Plan& plan, ReduceOp op, int rank, int size,
                            const GpuTensors& tensors, Address scratch) {
  return ProgramWriter(op, rank, size, tensors, scratch).Write(plan);
}

}  // namespace muster::collectives
