// What the parts of a group need around them, for tests of one part alone.

#pragma once

#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/engine/frame.h"

namespace muster::collectives {

// As worker `self` sees a world with that many replicas on each worker.
inline GroupView WorldOf(const std::vector<int>& replicas, int self) {
  GroupView view{.name = "world", .self = self, .segment_bytes = 64};
  for (int worker = 0; worker < std::ssize(replicas); ++worker) {
    const std::string task = absl::StrCat("worker:", worker);
    for (int i = 0; i < replicas[worker]; ++i)
      view.Add(WorkerId{worker}, task,
               {.label = task, .world_rank = WorldRank{view.size()}});
  }
  return view;
}

struct KeptOutbox final : Outbox {
  void Send(WorkerId worker, Frame frame) override {
    sent.emplace_back(ToInt(worker), std::move(frame.body));
  }
  void Log(absl::string_view message) override { log.emplace_back(message); }

  std::deque<std::pair<int, Frame::Body>> sent;
  std::vector<std::string> log;
};

}  // namespace muster::collectives
