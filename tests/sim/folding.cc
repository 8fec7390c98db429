#include "tests/sim/folding.h"

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

#include "collectives/engine/call.h"

namespace muster::sim {

using collectives::Call;
using collectives::FoldArea;
using collectives::Reduction;
using Memory = std::shared_ptr<std::byte[]>;

// One replica's place in an area.
class Seat : public std::enable_shared_from_this<Seat> {
 public:
  Seat(const FoldingBuffers& buffers, Memory memory, int size, int rank)
      : folder_(buffers.folder()),
        memory_(std::move(memory)),
        fold_({memory_.get(), size}, rank) {}

  // These four run in the daemon.
  void Offer() {
    InReplica({}, [this] { InDaemon([this] { mapped_ = true; }); });
  }
  bool mapped() const { return mapped_; }
  void Start(const std::shared_ptr<FoldingBuffers>& buffers,
             absl::Span<const Reduction> reductions) {
    if (unreported_++ == 0) *heard_ = folder_.timeline.now();
    buffers->heard_ = heard_;
    calls_.emplace_back(buffers, fold_.Add(*buffers, reductions));
    if (calls_.size() == 1) InReplica({}, [this] { Work({}); });
  }
  void TakeBack() {
    InReplica({}, [this] { taken_back_ = true; });
  }

 private:
  static constexpr absl::Duration kShortestPause = absl::Microseconds(1);
  static constexpr absl::Duration kReportPeriod = absl::Milliseconds(30);

  void Work(absl::Duration pause) {
    if (taken_back_) return;
    const bool stepped = fold_.Step();
    while (!calls_.empty() && calls_.front().second <= fold_.collected()) {
      InDaemon([this, buffers = calls_.front().first] {
        buffers->has_folded_ = true;
        --unreported_;
      });
      calls_.pop_front();
    }
    if (calls_.empty()) return;
    if (folder_.timeline.now() - reported_ >= kReportPeriod) InDaemon([] {});
    pause = stepped ? absl::ZeroDuration()
                    : std::clamp(2 * pause, kShortestPause, kReportPeriod);
    InReplica(pause, [this, pause] { Work(pause); });
  }

  void InReplica(absl::Duration delay, Action action) {
    folder_.timeline.After(delay + folder_.timeline.Delay(), &folder_.process,
                           [self = shared_from_this(), action] { action(); });
  }
  void InDaemon(Action action) {
    reported_ = folder_.timeline.now();
    folder_.request([self = shared_from_this(), action] {
      *self->heard_ = self->folder_.timeline.now();
      action();
    });
  }

  const Folder folder_;
  const Memory memory_;
  // The replica's.
  collectives::ReplicaFold fold_;
  std::deque<std::pair<std::shared_ptr<FoldingBuffers>, int64_t>> calls_;
  absl::Time reported_;
  bool taken_back_ = false;
  // The daemon's.
  const std::shared_ptr<absl::Time> heard_ = std::make_shared<absl::Time>();
  int unreported_ = 0;
  bool mapped_ = false;
};

namespace {

std::shared_ptr<FoldingBuffers> BuffersOf(const Call& call, int rank) {
  return std::static_pointer_cast<FoldingBuffers>(
      call.participants[rank].buffers);
}

class Seats final : public collectives::Folders {
 public:
  explicit Seats(const Call& call) {
    const auto size = static_cast<int>(call.participants.size());
    // Only the counters need to be zero, and most pages are never touched.
    const Memory memory(
        new (kAlignment) std::byte[FoldArea::BytesFor(size)],
        [](std::byte* bytes) { operator delete[](bytes, kAlignment); });
    for (int rank = 0; rank < size; ++rank) {
      new (FoldArea(memory.get(), size).RegionOf(rank)) FoldArea::Counters();
      seats_.push_back(
          std::make_shared<Seat>(*BuffersOf(call, rank), memory, size, rank));
      seats_.back()->Offer();
    }
  }

  ~Seats() override {
    for (const std::shared_ptr<Seat>& seat : seats_) seat->TakeBack();
  }

  bool Start(const Call& call,
             absl::Span<const Reduction> reductions) override {
    if (!std::ranges::all_of(seats_, &Seat::mapped)) return false;
    for (int rank = 0; rank < std::ssize(seats_); ++rank)
      seats_[rank]->Start(BuffersOf(call, rank), reductions);
    return true;
  }

 private:
  static constexpr std::align_val_t kAlignment{alignof(FoldArea::Counters)};

  std::vector<std::shared_ptr<Seat>> seats_;
};

}  // namespace

std::unique_ptr<collectives::Folders> FoldingBuffers::OfferArea(
    const Call& call) {
  return std::make_unique<Seats>(call);
}

}  // namespace muster::sim
