#include "collectives/mailroom.h"

#include <algorithm>

namespace muster::collectives {
namespace {

bool Wants(const Call& recv, const Offer& offer) {
  return recv.partner == kAll || recv.partner == offer.rank;
}

int64_t FootprintOf(const Offer& offer) {
  return FootprintOf(*offer.descriptor) +
         (offer.input ? offer.input->size() : 0);
}

}  // namespace

Call* Mailroom::Post(Offer& offer) {
  const Address address(offer.descriptor->root, offer.descriptor->tag);
  Box& box = boxes_[address];
  const auto found =
      std::find_if(box.recvs.begin(), box.recvs.end(),
                   [&](const Call* recv) { return Wants(*recv, offer); });
  if (found == box.recvs.end()) {
    bytes_from_[offer.rank] += FootprintOf(offer);
    box.offers.push_back(std::move(offer));
    return nullptr;
  }
  Call* recv = *found;
  box.recvs.erase(found);
  Tidy(address);
  return recv;
}

std::optional<Offer> Mailroom::Ask(int rank, Call& recv) {
  const Address address(rank, recv.table[rank]->tag);
  Box& box = boxes_[address];
  const auto found =
      std::find_if(box.offers.begin(), box.offers.end(),
                   [&](const Offer& offer) { return Wants(recv, offer); });
  if (found == box.offers.end()) {
    box.recvs.push_back(&recv);
    return std::nullopt;
  }
  Offer offer = std::move(*found);
  box.offers.erase(found);
  bytes_from_[offer.rank] -= FootprintOf(offer);
  Tidy(address);
  return offer;
}

void Mailroom::Withdraw(int rank, const Call& recv) {
  const Address address(rank, recv.table[rank]->tag);
  std::erase(boxes_[address].recvs, &recv);
  Tidy(address);
}

int64_t Mailroom::BytesFrom(int rank) const {
  const auto found = bytes_from_.find(rank);
  return found == bytes_from_.end() ? 0 : found->second;
}

Call* Mailroom::TakeSend(int64_t id) {
  const auto entry = sends_.extract(id);
  return entry.empty() ? nullptr : entry.mapped();
}

void Mailroom::Tidy(const Address& address) {
  const Box& box = boxes_[address];
  if (box.offers.empty() && box.recvs.empty()) boxes_.erase(address);
}

}  // namespace muster::collectives
