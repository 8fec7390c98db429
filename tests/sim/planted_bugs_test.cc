// Shows that the audit can fail.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <string>
#include <variant>

#include "tests/sim/families.h"
#include "tests/sim/simulation.h"

namespace muster::sim {
namespace {

namespace c = collectives;

// Each bug is planted in the network, where it acts as the same bug in a
// daemon.
TEST(Sim, CatchesPlantedBugs) {
  using View = cluster::View;
  struct Bug {
    const char* name;
    Tap tap;
    const char* violation;
    Family family = WithOneFault;
  };
  const Bug bugs[] = {
      {"frames of an old epoch are taken for new ones",
       {.frame =
            [](int /*from*/, const View* view, c::Frame& frame) {
              if (view != nullptr && frame.epoch < view->epoch &&
                  std::holds_alternative<c::Row>(frame.body)) {
                frame.group_key = view->group_key;
                frame.epoch = view->epoch;
              }
              return true;
            }},
       "Wrong blame"},
      {"departures are dropped",
       {.frame =
            [](int /*from*/, const View* /*view*/, c::Frame& frame) {
              return !std::holds_alternative<c::Departure>(frame.body);
            }},
       "Hang"},
      {"a heartbeat is taken to say that replicas have heard of a break",
       {.frame =
            [](int /*from*/, const View* /*view*/, c::Frame& frame) {
              if (std::holds_alternative<c::Heartbeat>(frame.body) &&
                  frame.on_control_link())
                frame.body = c::Heard{};
              return true;
            }},
       "Early abort",
       WithDelegates},
      {"goodbyes are dropped",
       {.frame =
            [](int /*from*/, const View* /*view*/, c::Frame& frame) {
              return !std::holds_alternative<c::Goodbye>(frame.body);
            }},
       "Unheard farewell"},
      {"a buffer is reused while a segment is on its way",
       {.frame =
            [](int /*from*/, const View* /*view*/, c::Frame& frame) {
              auto* segment = std::get_if<c::Segment>(&frame.body);
              if (segment != nullptr && segment->stripe == 5) {
                segment->bytes =
                    c::Bytes::Adopt(std::string(segment->bytes.size(), 'x'));
              }
              return true;
            }},
       "Wrong result"},
      {"a view forgets a commit",
       {.view = [](int /*to*/,
                   View& view) { view.committed -= view.committed > 0; }},
       "Split verdict"},
      {"each half of a group is granted an epoch of its own",
       {.view =
            [](int to, View& view) {
              if (view.epoch == 1) return;
              view.group_key = Mix(view.group_key, to % 2);
              std::erase_if(view.members, [to](const cluster::Member& member) {
                return member.worker % 2 != to % 2;
              });
            }},
       "Two epochs"},
      {"a departure loses its cause",
       {.frame =
            [](int /*from*/, const View* /*view*/, c::Frame& frame) {
              if (auto* departure = std::get_if<c::Departure>(&frame.body))
                departure->cause = absl::OkStatus();
              return true;
            }},
       "Wrong blame",
       Ring},
      {"a stall report does not say whom a replica waits for",
       {.frame =
            [](int /*from*/, const View* /*view*/, c::Frame& frame) {
              if (auto* stall_report =
                      std::get_if<c::StallReport>(&frame.body)) {
                for (auto& replica : stall_report->replicas)
                  replica.waits.clear();
              }
              return true;
            }},
       "Wrong blame",
       Ring},
      {"a relay joins inputs in the wrong order",
       {.frame =
            [](int /*from*/, const View* /*view*/, c::Frame& frame) {
              auto* relay = std::get_if<c::Relay>(&frame.body);
              if (relay == nullptr || !relay->calls[0].inputs) return true;
              c::Bytes& inputs = *relay->calls[0].inputs;
              std::string text(inputs.size(), 0);
              inputs.CopyTo(reinterpret_cast<std::byte*>(text.data()));
              std::rotate(text.begin(), text.begin() + inputs.size() / 8 * 4,
                          text.end());
              inputs = c::Bytes::Adopt(std::move(text));
              return true;
            }},
       "Wrong result"},
      {"a departure does not wait for the tables on their way",
       {.frame =
            [](int /*from*/, const View* /*view*/, c::Frame& frame) {
              if (auto* departure = std::get_if<c::Departure>(&frame.body))
                departure->relayed = 0;
              return true;
            }},
       "Needless failure",
       Small},
      {"refusals of subgroups are dropped",
       {.frame =
            [](int /*from*/, const View* /*view*/, c::Frame& frame) {
              return !std::holds_alternative<c::Refusal>(frame.body);
            }},
       "Hang",
       Overlapping},
  };
  for (const Bug& bug : bugs) {
    bool caught = false;
    for (uint64_t seed = 0; seed < 5000 && !caught; ++seed) {
      const Scenario sound = bug.family(seed);
      Scenario planted = sound;
      planted.tap = bug.tap;
      caught = Simulate(planted).violation.starts_with(bug.violation) &&
               Simulate(sound).violation.empty();
      if (caught) std::cout << bug.name << ": seed " << seed << "\n";
    }
    EXPECT_TRUE(caught) << bug.name;
  }
}

}  // namespace
}  // namespace muster::sim
