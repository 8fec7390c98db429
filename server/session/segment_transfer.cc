#include "server/session/segment_transfer.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace muster::server {
namespace {

using collectives::Buffer;
using collectives::Bytes;

constexpr int64_t kMostBacklogBytes = int64_t{4} << 20;
constexpr absl::Duration kStall = absl::Milliseconds(100);

template <typename Message>
void SetPlace(uint64_t call, const collectives::Layout& layout,
              Message& message) {
  message.set_call(call);
  Encode(layout, *message.mutable_regions());
}

}  // namespace

void Encode(const collectives::Layout& layout,
            google::protobuf::RepeatedPtrField<v1::Region>& regions) {
  for (const collectives::Region& region : layout.regions()) {
    v1::Region& out = *regions.Add();
    out.set_offset(region.offset);
    out.set_run(region.run);
    out.set_count(region.count);
    out.set_stride(region.stride);
  }
}

SegmentTransfer::SegmentTransfer(const EventLoop& loop, ReplyWriter& writer,
                                 std::shared_ptr<Staging> staging)
    : loop_(loop), writer_(writer), staging_(std::move(staging)) {}

collectives::CallBuffers::PendingInput SegmentTransfer::Pull(
    uint64_t call, const collectives::Layout& input) {
  if (!IsOwed()) answered_ = loop_.now();
  auto result = std::make_shared<std::optional<Bytes>>();
  PendingPull& pull =
      pulls_.emplace_back(PendingPull{input.size(), {}, result});
  v1::Reply reply;
  SetPlace(call, input, *reply.mutable_pull());
  if (std::optional<Buffer> slot = Stage(input.size())) {
    pull.slot = std::move(*slot).Seal();
    reply.mutable_pull()->set_staging_offset(*staging_->OffsetOf(*pull.slot));
  }
  Send(reply);
  return result;
}

absl::Status SegmentTransfer::OnInput(Bytes data) {
  if (pulls_.empty()) {
    return absl::InvalidArgumentError("An Input came that no Pull asked for.");
  }
  PendingPull pull = std::move(pulls_.front());
  pulls_.pop_front();
  answered_ = loop_.now();
  const auto result = pull.result.lock();
  if (result == nullptr) return absl::OkStatus();
  if (!pull.slot && data.size() != pull.size) {
    return absl::InvalidArgumentError(
        absl::StrCat("An Input has ", data.size(),
                     " bytes, but its Pull asked for ", pull.size, "."));
  }
  *result = pull.slot ? *std::move(pull.slot) : std::move(data);
  return absl::OkStatus();
}

Buffer SegmentTransfer::Reserve(int64_t size) {
  std::optional<Buffer> slot = Stage(size);
  return slot ? *std::move(slot) : Buffer::Allocate(size);
}

std::optional<Buffer> SegmentTransfer::Reclaim(const Bytes& pulled) const {
  if (staging_ == nullptr || !staging_->OffsetOf(pulled)) return std::nullopt;
  return Buffer{const_cast<std::byte*>(pulled.data()), pulled.size(),
                pulled.owner()};
}

void SegmentTransfer::Push(uint64_t call, const collectives::Layout& output,
                           const Bytes& bytes) {
  if (!IsOwed()) answered_ = loop_.now();
  v1::Reply reply;
  SetPlace(call, output, *reply.mutable_output());
  if (staging_ != nullptr && staging_->OffsetOf(bytes)) {
    untaken_.push_back(bytes);
  } else if (std::optional<Buffer> slot = Stage(bytes.size())) {
    bytes.CopyTo(slot->data);
    untaken_.push_back(std::move(*slot).Seal());
  } else {
    return Send(reply, bytes);
  }
  untaken_bytes_ += bytes.size();
  reply.mutable_output()->set_staging_offset(
      *staging_->OffsetOf(untaken_.back()));
  Send(reply);
}

absl::Status SegmentTransfer::OnTaken() {
  if (untaken_.empty()) {
    return absl::InvalidArgumentError("A Taken came with no Output to take.");
  }
  untaken_bytes_ -= untaken_.front().size();
  untaken_.pop_front();
  answered_ = loop_.now();
  return absl::OkStatus();
}

bool SegmentTransfer::Backlogged() const {
  return untaken_bytes_ + backlog() > kMostBacklogBytes;
}

bool SegmentTransfer::Stalled(absl::Time now) const {
  return IsOwed() && now - answered_ > kStall;
}

bool SegmentTransfer::IsOwed() const {
  return !pulls_.empty() || !untaken_.empty() || Backlogged();
}

std::optional<Buffer> SegmentTransfer::Stage(int64_t size) {
  return staging_ != nullptr ? staging_->Allocate(size) : std::nullopt;
}

}  // namespace muster::server
