#include "server/worker/early_frames.h"

#include <variant>

#include "collectives/base/limits.h"

namespace muster::server {
namespace {

int64_t FootprintOf(const collectives::Frame& frame) {
  int64_t bytes = sizeof(frame) + collectives::kMaxReasonBytes;
  if (const auto* segment = std::get_if<collectives::Segment>(&frame.body)) {
    bytes += segment->bytes.size();
  } else if (const auto* row = std::get_if<collectives::Row>(&frame.body)) {
    bytes += row->inputs ? row->inputs->size() : 0;
    for (const auto& descriptor : row->descriptors) {
      bytes += collectives::FootprintOf(*descriptor);
    }
  } else if (const auto* relay = std::get_if<collectives::Relay>(&frame.body)) {
    for (const collectives::JoinedRows& rows : relay->calls)
      bytes += rows.footprint();
  } else if (const auto* send_request =
                 std::get_if<collectives::SendRequest>(&frame.body)) {
    bytes += collectives::FootprintOf(*send_request->descriptor) +
             (send_request->input ? send_request->input->size() : 0);
  }
  return bytes;
}

}  // namespace

bool EarlyFrames::Hold(Entry early) {
  // These two are repeated for as long as they hold.
  if (std::holds_alternative<collectives::Heartbeat>(early.frame.body))
    return true;
  if (std::holds_alternative<collectives::Break>(early.frame.body)) {
    // It may have been overtaken by frames of the epoch after it. Who has left
    // still matters to that group's subgroups.
    std::erase_if(entries_, [&](const Entry& held) {
      const bool leave_taking =
          std::holds_alternative<collectives::Departure>(held.frame.body) ||
          std::holds_alternative<collectives::Goodbye>(held.frame.body);
      const bool ended =
          held.worker == early.worker &&
          (RunAndEpoch(held.frame) < RunAndEpoch(early.frame) ||
           (held.frame.group_key == early.frame.group_key && !leave_taking));
      if (ended) bytes_[held.worker] -= FootprintOf(held.frame);
      return ended;
    });
  }
  bytes_[early.worker] += FootprintOf(early.frame);
  if (bytes_[early.worker] > 8 * collectives::kMaxBytesInFlight) return false;
  entries_.push_back(std::move(early));
  return true;
}

}  // namespace muster::server
