#include "collectives/match_queue.h"

#include <algorithm>

namespace muster::collectives {
namespace {

bool Wants(const Call& recv, const SendRequest& send_request) {
  return recv.partner == kAll || recv.partner == send_request.rank;
}

int64_t FootprintOf(const SendRequest& send_request) {
  return FootprintOf(*send_request.descriptor) +
         (send_request.input ? send_request.input->size() : 0);
}

}  // namespace

Call* MatchQueue::Post(SendRequest& send_request) {
  const Address address(send_request.descriptor->root,
                        send_request.descriptor->tag);
  Box& box = boxes_[address];
  const auto found = std::find_if(
      box.recvs.begin(), box.recvs.end(),
      [&](const Call* recv) { return Wants(*recv, send_request); });
  if (found == box.recvs.end()) {
    bytes_from_[send_request.rank] += FootprintOf(send_request);
    box.sends.push_back(std::move(send_request));
    return nullptr;
  }
  Call* recv = *found;
  box.recvs.erase(found);
  Tidy(address);
  return recv;
}

std::optional<SendRequest> MatchQueue::Ask(int rank, Call& recv) {
  const Address address(rank, recv.table[rank]->tag);
  Box& box = boxes_[address];
  const auto found = std::find_if(box.sends.begin(), box.sends.end(),
                                  [&](const SendRequest& send_request) {
                                    return Wants(recv, send_request);
                                  });
  if (found == box.sends.end()) {
    box.recvs.push_back(&recv);
    return std::nullopt;
  }
  SendRequest send_request = std::move(*found);
  box.sends.erase(found);
  bytes_from_[send_request.rank] -= FootprintOf(send_request);
  Tidy(address);
  return send_request;
}

void MatchQueue::Withdraw(int rank, const Call& recv) {
  const Address address(rank, recv.table[rank]->tag);
  std::erase(boxes_[address].recvs, &recv);
  Tidy(address);
}

int64_t MatchQueue::BytesFrom(int rank) const {
  const auto found = bytes_from_.find(rank);
  return found == bytes_from_.end() ? 0 : found->second;
}

Call* MatchQueue::TakeSend(int64_t id) {
  const auto entry = sends_.extract(id);
  return entry.empty() ? nullptr : entry.mapped();
}

void MatchQueue::Tidy(const Address& address) {
  const Box& box = boxes_[address];
  if (box.sends.empty() && box.recvs.empty()) boxes_.erase(address);
}

}  // namespace muster::collectives
