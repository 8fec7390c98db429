#include "collectives/group/match_queue.h"

#include <algorithm>

namespace muster::collectives {
namespace {

bool Wants(const Call& recv, const SendRequest& request) {
  return recv.partner == kAll || recv.partner == request.rank;
}

int64_t FootprintOf(const SendRequest& request) {
  return FootprintOf(*request.descriptor) +
         (request.input ? request.input->size() : 0);
}

}  // namespace

Call* MatchQueue::AddSend(SendRequest& request) {
  const Address address(request.descriptor->root, request.descriptor->tag);
  Queue& queue = queues_[address];
  const auto found =
      std::find_if(queue.recvs.begin(), queue.recvs.end(),
                   [&](const Call* recv) { return Wants(*recv, request); });
  if (found == queue.recvs.end()) {
    bytes_from_[request.rank] += FootprintOf(request);
    queue.sends.push_back(std::move(request));
    return nullptr;
  }
  Call* recv = *found;
  queue.recvs.erase(found);
  EraseIfEmpty(address);
  return recv;
}

std::optional<SendRequest> MatchQueue::AddRecv(int rank, Call& recv) {
  const Address address(rank, recv.table[rank]->tag);
  Queue& queue = queues_[address];
  const auto found = std::find_if(
      queue.sends.begin(), queue.sends.end(),
      [&](const SendRequest& request) { return Wants(recv, request); });
  if (found == queue.sends.end()) {
    queue.recvs.push_back(&recv);
    return std::nullopt;
  }
  SendRequest request = std::move(*found);
  queue.sends.erase(found);
  bytes_from_[request.rank] -= FootprintOf(request);
  EraseIfEmpty(address);
  return request;
}

void MatchQueue::RemoveRecv(int rank, const Call& recv) {
  const Address address(rank, recv.table[rank]->tag);
  std::erase(queues_[address].recvs, &recv);
  EraseIfEmpty(address);
}

int64_t MatchQueue::BytesFrom(int rank) const {
  const auto found = bytes_from_.find(rank);
  return found == bytes_from_.end() ? 0 : found->second;
}

Call* MatchQueue::TakeSend(int64_t id) {
  const auto entry = sends_.extract(id);
  return entry.empty() ? nullptr : entry.mapped();
}

void MatchQueue::EraseIfEmpty(const Address& address) {
  const Queue& queue = queues_[address];
  if (queue.sends.empty() && queue.recvs.empty()) queues_.erase(address);
}

}  // namespace muster::collectives
