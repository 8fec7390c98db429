// The replicas of a simulated group on one worker, as they fold its calls among
// themselves. Each runs a real ReplicaFold, a step at a time, and goes on for a
// moment after the daemon has taken the area back.

#pragma once

#include <functional>
#include <memory>

#include "absl/time/time.h"
#include "collectives/engine/call_buffers.h"
#include "tests/sim/timeline.h"

namespace muster::sim {

// A replica, as far as folding goes. It outlives its areas.
struct Folder {
  Timeline& timeline;
  Process& process;
  // Has the daemon do something, after all that it was asked before.
  std::function<void(Action)> request;
};

class FoldingBuffers : public collectives::CallBuffers,
                       public collectives::ReplicaFold::Tensors {
 public:
  // For a call whose buffers are all of this class.
  std::unique_ptr<collectives::Folders> OfferArea(
      const collectives::Call& call) final;
  bool HasFolded() const final { return has_folded_; }

  void Read(const collectives::Layout& layout, std::byte* stream) final {
    layout.Collect(input_space(), stream);
  }
  void Write(const std::byte* stream, const collectives::Layout& layout) final {
    layout.Spread({{stream, static_cast<size_t>(layout.size())}, nullptr},
                  output_space());
  }
  const std::byte* input() const final {
    return in_one_piece() ? input_space() : nullptr;
  }
  std::byte* output() const final {
    return in_one_piece() ? output_space() : nullptr;
  }

 protected:
  bool was_folding() const { return heard_ != nullptr; }
  // How long the replica has said nothing while it had this call to fold.
  absl::Duration Silence(absl::Time now) const {
    return was_folding() && !has_folded_ ? now - *heard_ : absl::ZeroDuration();
  }

 private:
  friend class Seat;

  virtual Folder folder() const = 0;
  virtual const std::byte* input_space() const = 0;
  virtual std::byte* output_space() const = 0;
  virtual bool in_one_piece() const = 0;

  std::shared_ptr<const absl::Time> heard_;
  bool has_folded_ = false;
};

}  // namespace muster::sim
