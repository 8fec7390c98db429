#include "server/session/folding_client.h"

#include <algorithm>
#include <vector>

#include "collectives/engine/call.h"
#include "collectives/folding/fold_area.h"
#include "proto/shm/local_channel.h"
#include "server/session/host_buffers.h"

namespace muster::server {
namespace {

using collectives::Call;

// One that only waits reports too, and may be off its core for a while.
constexpr absl::Duration kSilence = absl::Milliseconds(400);

HostBuffers& BuffersOf(const Call::LocalParticipant& participant) {
  return static_cast<HostBuffers&>(*participant.buffers);
}

class ClientFolders final : public collectives::Folders {
 public:
  ClientFolders(const Call& call, int memfd) {
    const auto size = static_cast<int>(call.participants.size());
    for (int rank = 0; rank < size; ++rank) {
      clients_.push_back(BuffersOf(call.participants[rank]).folding_client());
      clients_.back().lock()->Offer(area_, memfd, size, rank);
    }
  }

  ~ClientFolders() override {
    for (const std::weak_ptr<FoldingClient>& weak : clients_) {
      if (const auto client = weak.lock()) client->TakeBack(area_);
    }
  }

  bool Start(const Call& call,
             absl::Span<const collectives::Reduction> reductions) override {
    const auto has_mapped = [this](const Call::LocalParticipant& participant) {
      return BuffersOf(participant).folding_client().lock()->HasMapped(area_);
    };
    if (!std::ranges::all_of(call.participants, has_mapped)) return false;
    for (const Call::LocalParticipant& participant : call.participants)
      BuffersOf(participant).Fold(area_, reductions);
    return true;
  }

 private:
  // Ids rise across all clients, which wait on the lowest area first.
  static inline uint64_t last_area = 0;

  const uint64_t area_ = ++last_area;
  std::vector<std::weak_ptr<FoldingClient>> clients_;
};

}  // namespace

void FoldingClient::Offer(uint64_t area, int memfd, int size, int rank) {
  if (!proto::SendNote(socket_, {proto::Note::Kind::kArea, area}, memfd))
    return;
  offered_.insert(area);
  v1::Reply reply;
  reply.mutable_area()->set_id(area);
  reply.mutable_area()->set_size(size);
  reply.mutable_area()->set_rank(rank);
  transfer_.Send(reply);
}

void FoldingClient::TakeBack(uint64_t area) {
  if (offered_.erase(area) == 0) return;
  mapped_.erase(area);
  absl::erase_if(folding_,
                 [area](const auto& entry) { return entry.second == area; });
  v1::Reply reply;
  reply.mutable_area()->set_id(area);
  transfer_.Send(reply);
}

void FoldingClient::Start(uint64_t call, uint64_t area,
                          absl::Span<const collectives::Reduction> reductions) {
  if (folding_.empty()) heard_ = loop_.now();
  folding_[call] = area;
  v1::Reply reply;
  v1::Fold& fold = *reply.mutable_fold();
  fold.set_call(call);
  fold.set_area(area);
  for (const collectives::Reduction& reduction : reductions) {
    v1::Fold::Reduction& added = *fold.add_reductions();
    added.set_dtype(static_cast<v1::DType>(reduction.dtype));
    added.set_op(static_cast<v1::ReduceOp>(reduction.op));
    Encode(reduction.from, *added.mutable_input());
    Encode(reduction.to, *added.mutable_output());
    added.set_most_part_bytes(reduction.most_part_bytes);
  }
  transfer_.Send(reply);
}

bool FoldingClient::Stalled(absl::Time now) const {
  return !folding_.empty() && now - heard_ > kSilence;
}

void FoldingClient::OnMapped(const v1::AreaMapped& mapped) {
  if (offered_.contains(mapped.id())) mapped_.insert(mapped.id());
}

void FoldingClient::OnFolding(const v1::Folding& folding) {
  heard_ = loop_.now();
  if (folding.has_finished()) folding_.erase(folding.finished());
}

std::unique_ptr<collectives::Folders> OfferAreaFor(const Call& call) {
  const proto::UniqueFd memory = proto::CreateSharedMemory(
      "muster-fold", collectives::FoldArea::BytesFor(
                         static_cast<int>(call.participants.size())));
  if (!memory.valid()) return nullptr;
  return std::make_unique<ClientFolders>(call, memory.get());
}

}  // namespace muster::server
