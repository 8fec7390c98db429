// What the ports of a client's calls have in common: telling the client how its
// call goes.
//
// Its Session and the epoch share it. Only the event loop's thread may call it.

#ifndef MUSTER_SERVER_CLIENT_BUFFERS_H_
#define MUSTER_SERVER_CLIENT_BUFFERS_H_

#include <cstdint>
#include <vector>

#include "collectives/call_buffers.h"
#include "server/segment_transfer.h"

namespace muster::server {

class ClientBuffers : public collectives::CallBuffers {
 public:
  void Answer(const collectives::Outcome& outcome,
              const collectives::Bytes& output) final;
  void Warn(absl::string_view message) final;

  // For a client that has said what they are.
  void LeaveOutputsUnlisted() { lists_outputs_ = false; }

  void SetOverdue() { overdue_ = true; }
  bool Overdue() const override { return overdue_; }

  // For a call that has ended: tells the client once nothing uses its memory,
  // and returns whether it has been told. In a `hurry`, the session has ended.
  virtual bool Settle(absl::Time now, bool hurry) = 0;

 protected:
  // When the epoch is done with the call, `id` is added to `ended`.
  ClientBuffers(uint64_t id, SegmentTransfer& transfer,
                std::vector<uint64_t>& ended)
      : id_(id), transfer_(transfer), ended_(ended) {}

  uint64_t id() const { return id_; }
  SegmentTransfer& transfer() const { return transfer_; }
  bool told() const { return told_; }

  void NoteEnd() { ended_.push_back(id_); }
  void SendPlanned(const collectives::Outcome& outcome);
  void SendDone(const collectives::Outcome* outcome,
                const collectives::Bytes& output);
  void SendError(const absl::Status& error);

 private:
  const uint64_t id_;
  SegmentTransfer& transfer_;
  std::vector<uint64_t>& ended_;
  bool lists_outputs_ = true;
  bool overdue_ = false;
  bool told_ = false;
};

}  // namespace muster::server

#endif  // MUSTER_SERVER_CLIENT_BUFFERS_H_
