#include "collectives/cpu/in_place.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "collectives/kernels/fold.h"
#include "collectives/kernels/identity.h"

namespace muster::collectives {
namespace {

// A piece of a result stays in the second-level cache while it is copied.
constexpr int64_t kPieceBytes = int64_t{128} << 10;

// These two count each byte once for every replica that it is copied for. The
// first takes a few milliseconds, after which the event loop gets its turn.
constexpr int64_t kBytesAtOnce = int64_t{32} << 20;
// A thread that is woken for less comes too late.
constexpr int64_t kBytesPerThread = int64_t{4} << 20;
// More would only wait for memory.
constexpr int64_t kMostThreads = 8;

// How often the pass copies each place of a stripe, in all its blocks.
int64_t CopiesOf(const GroupView& view, const Pass& pass) {
  int64_t copies = 0;
  for (const Block& block : pass.blocks)
    copies += block.source == kAll || block.target == kAll ? view.size() : 1;
  return copies;
}

int64_t UnitsIn(int64_t bytes, const Pass& pass) {
  return std::max<int64_t>(bytes / pass.partial_unit(), 1);
}

// The tensors of a call, by rank.
class Spaces {
 public:
  explicit Spaces(const Call& call) {
    for (const Call::LocalParticipant& participant : call.participants)
      mapped_.push_back(participant.buffers ? participant.buffers->mapped()
                                            : CallBuffers::Mapped());
  }

  bool Hold(const Block& block) const {
    for (const CallBuffers::Mapped& source : SourcesOf(block)) {
      if (block.from.size() > 0 && source.input.empty()) return false;
    }
    for (const CallBuffers::Mapped& target : Of(block.target)) {
      if (block.to.size() > 0 && target.output == nullptr) return false;
    }
    return true;
  }

  // Any thread may call it, for units that no other is running.
  void Run(const Pass& pass, const Block& block, int64_t begin,
           int64_t end) const {
    const Layout from =
        block.from.Slice(begin * pass.input_unit(), end * pass.input_unit());
    const Layout to =
        block.to.Slice(begin * pass.output_unit(), end * pass.output_unit());
    if (to.size() == 0) return;  // It is past the block's end, or all padding.
    Operands operands;
    for (const CallBuffers::Mapped& source : SourcesOf(block))
      operands.push_back({.bytes = from.Extract({source.input, nullptr})});
    if (operands.empty()) {
      operands.push_back({.bytes = Identities(pass.kernel->input, pass.op,
                                              to.size() / pass.output_unit())});
    }
    absl::InlinedVector<std::byte*, 8> outputs;
    for (const CallBuffers::Mapped& target : Of(block.target))
      outputs.push_back(target.output);
    if (pass.kernel == nullptr) {
      for (std::byte* output : outputs) to.Spread(operands[0].bytes, output);
    } else {
      FoldInto(*pass.kernel, operands, block.operands, to, outputs);
    }
  }

 private:
  absl::Span<const CallBuffers::Mapped> SourcesOf(const Block& block) const {
    return block.source == kAll ? Of(kAll).first(block.operands)
                                : Of(block.source);
  }
  absl::Span<const CallBuffers::Mapped> Of(int rank) const {
    if (rank == kAll) return mapped_;
    return {&mapped_[rank], 1};
  }

  absl::InlinedVector<CallBuffers::Mapped, 8> mapped_;
};

}  // namespace

std::optional<int64_t> InPlaceLength(const GroupView& view, const Call& call,
                                     const Pass& pass) {
  if (view.num_workers() > 1) return std::nullopt;
  const Spaces spaces(call);
  for (const Block& block : pass.blocks) {
    if (!spaces.Hold(block)) return std::nullopt;
  }
  // Whole cache lines, so that threads share none.
  const int64_t bytes = kBytesAtOnce / CopiesOf(view, pass) / 64 * 64;
  // Small segments make for many stripes here too.
  return UnitsIn(std::min(bytes, 64 * view.segment_bytes), pass);
}

void RunInPlace(const GroupView& view, const Call& call, const Pass& pass,
                int64_t begin, int64_t end, ThreadPool& pool) {
  const Spaces spaces(call);
  const int64_t length = UnitsIn(kPieceBytes, pass);
  const int64_t blocks = std::ssize(pass.blocks);
  const int64_t bytes =
      (end - begin) * pass.partial_unit() * CopiesOf(view, pass);
  const auto threads = static_cast<int>(
      std::min<int64_t>({bytes / kBytesPerThread, view.size(), kMostThreads}));
  pool.ForEach((end - begin + length - 1) / length * blocks, threads,
               [&](int64_t piece) {
                 const int64_t first = begin + piece / blocks * length;
                 spaces.Run(pass, pass.blocks[piece % blocks], first,
                            std::min(first + length, end));
               });
}

}  // namespace muster::collectives
