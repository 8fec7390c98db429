// One job's frames of epochs that the resolver has yet to tell this worker of.
// A Job owns it.

#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "collectives/engine/frame.h"

namespace muster::server {

// Orders a job's epochs, across its runs.
template <typename FrameOrView>
std::pair<uint64_t, int64_t> RunAndEpoch(const FrameOrView& of) {
  return {of.run, of.epoch};
}

class EarlyFrames {
 public:
  struct Entry {
    int worker = 0;
    uint64_t incarnation = 0;
    collectives::Frame frame;
  };

  // Returns false if its worker has sent more than a sound one would.
  bool Hold(Entry early);
  std::vector<Entry> TakeAll() {
    bytes_.clear();
    return std::exchange(entries_, {});
  }

 private:
  std::vector<Entry> entries_;
  std::map<int, int64_t> bytes_;  // By worker.
};

}  // namespace muster::server
