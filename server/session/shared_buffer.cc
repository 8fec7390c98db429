#include "server/session/shared_buffer.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/base/limits.h"
#include "server/loop/log.h"

namespace muster::server {

absl::StatusOr<std::shared_ptr<SharedBuffer>> SharedBuffer::Map(
    proto::UniqueFd fd) {
  if (!fd.valid()) {
    return absl::ResourceExhaustedError(
        "No descriptor reached the daemon, which may have too many open "
        "files.");
  }
  const std::optional<int64_t> size = proto::SealedSize(fd.get());
  if (!size || *size > collectives::kMaxCallBytes) {
    return absl::InvalidArgumentError(
        "A shared buffer must be a memfd that is sealed against shrinking.");
  }
  auto mapping = std::make_shared<const proto::Mapping>(fd.get(), *size);
  if (mapping->data() == nullptr) {
    return absl::ResourceExhaustedError(
        absl::StrCat("The daemon cannot map ", *size,
                     " bytes: ", std::strerror(errno), "."));
  }
  return std::make_shared<SharedBuffer>(std::move(mapping));
}

SharedBuffer::SharedBuffer(std::shared_ptr<const proto::Mapping> mapping)
    : mapping_(std::move(mapping)) {}

collectives::Buffer SharedBuffer::Lend(int64_t offset, int64_t size,
                                       std::shared_ptr<const void> lease) {
  if (loans_.size() == loans_.capacity()) {
    std::erase_if(loans_, [](const auto& loan) { return loan.expired(); });
  }
  auto loan = std::make_shared<const Loan>(
      Loan{mapping_, std::move(lease), offset, size});
  loans_.push_back(loan);
  return {data() + offset, size, std::move(loan)};
}

void SharedBuffer::Recall() {
  std::erase_if(loans_, [](const auto& loan) { return loan.expired(); });
  if (loans_.empty()) return;
  // The loans' mapping will no longer be the client's memory throughout.
  mapping_ = mapping_->Duplicate();
  bool detached = true;
  for (const std::weak_ptr<const Loan>& weak : std::exchange(loans_, {})) {
    if (const std::shared_ptr<const Loan> loan = weak.lock())
      detached &= loan->mapping->Detach(loan->offset, loan->size);
  }
  if (!detached || mapping_ == nullptr) {
    // Peers will see this daemon die, which is better than a wrong result.
    LogError("Out of memory while taking back a client's buffer from gRPC.");
    std::_Exit(EXIT_FAILURE);
  }
}

}  // namespace muster::server
