#include "collectives/fold.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace muster::collectives {
namespace {

// Folds one tile at a time, so that every operand is read once and whatever
// lies between the operands and the result stays in the first-level cache.
class TileFolder {
 public:
  TileFolder(const Kernel& kernel, absl::Span<const Operand> operands)
      : kernel_(kernel), operands_(operands) {
    for (const Operand& operand : operands) {
      readers_.emplace_back(operand.bytes);
    }
  }

  int64_t capacity() const { return kTileBytes / SizeOf(kernel_.accumulator); }

  // Folds the next `count` elements into `result`, which is written last.
  void Next(int64_t count, std::byte* result) {
    count_ = count;
    next_ = 0;
    const bool one_worker = operands_.front().worker == operands_.back().worker;
    const std::byte* total =
        FoldWorker(total_.data(), one_worker ? result : total_.data());
    while (next_ < operands_.size()) {
      const std::byte* part = FoldWorker(part_.data(), part_.data());
      std::byte* into = next_ == operands_.size() ? result : total_.data();
      kernel_.combine(total, part, into, count);
      total = into;
    }
    if (total != result) {
      std::memcpy(result, total, count * SizeOf(kernel_.accumulator));
    }
  }

  std::byte* spare() { return total_.data(); }

 private:
  static constexpr int64_t kTileBytes = 8192;
  using Tile = std::array<std::byte, kTileBytes>;

  // Folds the next worker's operands by way of `tile`, the last time into
  // `result`. A lone operand is returned where it lies.
  const std::byte* FoldWorker(std::byte* tile, std::byte* result) {
    const int worker = operands_[next_].worker;
    const auto more = [&] {
      return next_ < operands_.size() && operands_[next_].worker == worker;
    };
    const std::byte* sum = Load(tile);
    while (more()) {
      const std::byte* operand = Load(operand_.data());
      std::byte* into = more() ? tile : result;
      kernel_.combine(sum, operand, into, count_);
      sum = into;
    }
    return sum;
  }

  // The next operand as accumulators, in `tile` unless it can be used in place.
  const std::byte* Load(std::byte* tile) {
    const bool ready = operands_[next_].widened || kernel_.widen == nullptr;
    ByteReader& reader = readers_[next_++];
    if (ready) return reader.Next(count_ * SizeOf(kernel_.accumulator), tile);
    kernel_.widen(reader.Next(count_ * SizeOf(kernel_.input), narrow_.data()),
                  tile, count_);
    return tile;
  }

  const Kernel& kernel_;
  const absl::Span<const Operand> operands_;
  absl::InlinedVector<ByteReader, 8> readers_;
  size_t next_ = 0;
  int64_t count_ = 0;
  alignas(64) Tile total_;
  alignas(64) Tile part_;
  alignas(64) Tile operand_;
  alignas(64) Tile narrow_;
};

}  // namespace

void FoldPartial(const Kernel& kernel, absl::Span<const Operand> operands,
                 int64_t count, std::byte* partial) {
  TileFolder folder(kernel, operands);
  for (int64_t done = 0; done < count; done += folder.capacity()) {
    folder.Next(std::min(folder.capacity(), count - done),
                partial + done * SizeOf(kernel.accumulator));
  }
}

void FoldFinal(const Kernel& kernel, absl::Span<const Operand> operands,
               int64_t count, int replicas, std::byte* output) {
  if (kernel.finish == nullptr) {
    FoldPartial(kernel, operands, count, output);
    return;
  }
  TileFolder folder(kernel, operands);
  for (int64_t done = 0; done < count; done += folder.capacity()) {
    const int64_t tile = std::min(folder.capacity(), count - done);
    folder.Next(tile, folder.spare());
    kernel.finish(folder.spare(), output + done * SizeOf(kernel.output), tile,
                  replicas);
  }
}

Bytes FoldInto(const Kernel& kernel, absl::Span<const Operand> operands,
               int replicas, const Layout& to, std::byte* space) {
  Buffer outputs = to.contiguous()
                       ? Buffer{space + to.regions().front().offset, to.size()}
                       : Buffer::Allocate(to.size());
  FoldFinal(kernel, operands, to.size() / SizeOf(kernel.output), replicas,
            outputs.data);
  Bytes result = std::move(outputs).Seal();
  to.Spread(result, space);
  return result;
}

}  // namespace muster::collectives
