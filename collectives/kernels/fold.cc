#include "collectives/kernels/fold.h"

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

  // Folds the next `count` elements into `result` and any `mirror`, which are
  // written last.
  void Next(int64_t count, std::byte* result, std::byte* mirror) {
    count_ = count;
    next_ = 0;
    result_ = result;
    mirror_ = mirror;
    const bool one_worker = operands_.front().worker == operands_.back().worker;
    const std::byte* total = FoldWorker(total_.data(), one_worker);
    while (next_ < operands_.size()) {
      const std::byte* part = FoldWorker(part_.data(), /*is_all=*/false);
      total = Combine(total, part, total_.data(), next_ == operands_.size());
    }
    if (operands_.size() > 1) return;
    for (std::byte* target : {result, mirror}) {
      if (target != nullptr && target != total)
        std::memcpy(target, total, count * SizeOf(kernel_.accumulator));
    }
  }

  std::byte* spare() { return total_.data(); }

 private:
  static constexpr int64_t kTileBytes = 8192;
  using Tile = std::array<std::byte, kTileBytes>;

  // Folds the next worker's operands by way of `tile`. A lone operand is
  // returned where it lies.
  const std::byte* FoldWorker(std::byte* tile, bool is_all) {
    const int worker = operands_[next_].worker;
    const auto more = [&] {
      return next_ < operands_.size() && operands_[next_].worker == worker;
    };
    const std::byte* sum = Load(tile);
    while (more()) {
      const std::byte* operand = Load(operand_.data());
      sum = Combine(sum, operand, tile, is_all && !more());
    }
    return sum;
  }

  const std::byte* Combine(const std::byte* left, const std::byte* right,
                           std::byte* tile, bool is_last) {
    std::byte* into = is_last ? result_ : tile;
    kernel_.combine(left, right, into, is_last ? mirror_ : nullptr, count_);
    return into;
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
  std::byte* result_ = nullptr;
  std::byte* mirror_ = nullptr;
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
                partial + done * SizeOf(kernel.accumulator), nullptr);
  }
}

void FoldFinal(const Kernel& kernel, absl::Span<const Operand> operands,
               int64_t count, int replicas,
               absl::Span<std::byte* const> outputs) {
  TileFolder folder(kernel, operands);
  const bool mirrors = kernel.finish == nullptr && outputs.size() > 1;
  for (int64_t done = 0; done < count; done += folder.capacity()) {
    const int64_t tile = std::min(folder.capacity(), count - done);
    const int64_t offset = done * SizeOf(kernel.output);
    std::byte* const first = outputs[0] + offset;
    if (kernel.finish == nullptr) {
      folder.Next(tile, first, mirrors ? outputs[1] + offset : nullptr);
    } else {
      folder.Next(tile, folder.spare(), nullptr);
      kernel.finish(folder.spare(), first, tile, replicas);
    }
    for (std::byte* other : outputs.subspan(mirrors ? 2 : 1))
      std::memcpy(other + offset, first, tile * SizeOf(kernel.output));
  }
}

void FoldInto(const Kernel& kernel, absl::Span<const Operand> operands,
              int replicas, const Layout& to,
              absl::Span<std::byte* const> spaces) {
  const int64_t count = to.size() / SizeOf(kernel.output);
  if (to.contiguous()) {
    absl::InlinedVector<std::byte*, 8> outputs;
    for (std::byte* space : spaces)
      outputs.push_back(space + to.regions().front().offset);
    return FoldFinal(kernel, operands, count, replicas, outputs);
  }
  Buffer stream = Buffer::Allocate(to.size());
  FoldFinal(kernel, operands, count, replicas, {stream.data});
  const Bytes result = std::move(stream).Seal();
  for (std::byte* space : spaces) to.Spread(result, space);
}

}  // namespace muster::collectives
