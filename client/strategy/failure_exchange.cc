#include "client/strategy/failure_exchange.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"

namespace muster::client {
namespace {

// The places of a report's tensors.
enum Section : uint8_t { kProgress, kCode, kFollowsLoss, kRanks, kText };

// What all replicas reported, joined by a gather.
class Reports {
 public:
  Reports(const std::vector<Tensor>& joined,
          const std::vector<int64_t>& lengths, int size)
      : joined_(joined), lengths_(lengths), size_(size) {}

  template <typename T>
  absl::Span<const T> Of(int rank, Section section) const {
    int64_t begin = 0;
    for (int i = 0; i < rank; ++i) begin += lengths_[section * size_ + i];
    return joined_[section].values<T>().subspan(
        begin, lengths_[section * size_ + rank]);
  }

  absl::Status ErrorOf(int rank) const {
    const absl::Span<const char> text = Of<char>(rank, kText);
    return collectives::FaultFromWire(Of<int>(rank, kCode).at(0),
                                      {text.data(), text.size()},
                                      Of<int>(rank, kRanks));
  }

 private:
  const std::vector<Tensor>& joined_;
  const std::vector<int64_t>& lengths_;
  const int size_;
};

}  // namespace

FailureExchange ExchangeFailures(Group& control, const Failure& failure,
                                 const Progress& progress) {
  const auto& [error, follows_loss] = failure;
  const std::vector<int64_t> own = {progress.steps, progress.updates};
  const std::vector<int> code = {static_cast<int>(error.code())};
  const std::vector<int> ranks = RanksAtFault(error);
  const absl::string_view text =
      error.message().substr(0, collectives::kMaxReasonBytes);
  std::vector<int64_t> lengths;
  const absl::StatusOr<std::vector<Tensor>> joined = control.AllGather(
      {own, code, TensorView(&follows_loss, {1}), ranks,
       TensorView(text.data(), {std::ssize(text)})},
      {.name = "the cause of a failure", .sizes = &lengths}, CallSite());

  if (!joined.ok()) {
    // For a peer that is gone, the first error is the one that names its call.
    const absl::Status loss = absl::IsUnavailable(joined.status()) &&
                                      absl::IsUnavailable(error) && follows_loss
                                  ? error
                                  : joined.status();
    return {follows_loss ? loss : error, loss};
  }
  const Reports reports(*joined, lengths, control.size());
  FailureExchange exchange = {error};
  for (int rank = 0; follows_loss && rank < control.size(); ++rank) {
    if (reports.Of<bool>(rank, kFollowsLoss).at(0)) continue;
    exchange.cause = reports.ErrorOf(rank);
    break;
  }
  for (int rank = 0; rank < control.size(); ++rank) {
    if (reports.Of<int64_t>(rank, kProgress) == own) continue;
    exchange.obstacle = absl::FailedPreconditionError(absl::StrCat(
        "The strategy cannot go on, as a failure left its replicas at "
        "different points, and its variables' copies may differ. ",
        exchange.cause.message()));
    break;
  }
  return exchange;
}

}  // namespace muster::client
