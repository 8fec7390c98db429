// A Group's membership. group_calls.cc has its collectives.

#include "muster/group.h"

#include <cstddef>
#include <utility>

#include "client/call.h"
#include "client/connect.h"
#include "client/session.h"
#include "collectives/fault.h"
#include "collectives/limits.h"

namespace muster {

absl::StatusOr<Group> Group::Connect(const ConnectOptions& options) {
  absl::StatusOr<std::shared_ptr<client::Session>> session =
      client::Connect(options);
  if (!session.ok()) return session.status();
  return Group(*std::move(session), nullptr);
}

Group::Group(std::shared_ptr<client::Session> session,
             std::shared_ptr<const client::Subgroup> subgroup)
    : session_(std::move(session)), subgroup_(std::move(subgroup)) {}

Group& Group::operator=(Group&& other) noexcept {
  const Group old(std::exchange(session_, std::move(other.session_)),
                  std::exchange(subgroup_, std::move(other.subgroup_)));
  return *this;
}

int Group::rank() const {
  return subgroup_ ? subgroup_->rank : session_->position().rank;
}

int Group::size() const {
  return subgroup_ ? static_cast<int>(subgroup_->ranks.size())
                   : session_->position().size;
}

int64_t Group::epoch() const {
  return subgroup_ ? subgroup_->epoch : session_->position().epoch;
}

int64_t Group::committed() const { return session_->position().committed; }
std::string Group::device() const { return session_->device(); }
std::optional<Gpu> Group::gpu() const { return session_->gpu(); }

absl::StatusOr<Group> Group::Subgroup(absl::Span<const int> ranks,
                                      const SubgroupOptions& options) {
  if (subgroup_ != nullptr &&
      (subgroup_->closed || epoch() != session_->position().epoch)) {
    return absl::FailedPreconditionError("The parent group has ended.");
  }
  // The daemon checks the arguments, so that the other members hear of a fault.
  v1::OpenGroup open;
  if (subgroup_ != nullptr) open.set_group(subgroup_->key);
  open.set_name(
      collectives::Printable(options.name, collectives::kMaxNameBytes));
  const int count = size();
  for (const int member : ranks.subspan(0, 2 * static_cast<size_t>(count))) {
    const bool exists = member >= 0 && member < count;
    open.add_ranks(!exists     ? -1
                   : subgroup_ ? subgroup_->ranks[member]
                               : member);
  }
  auto opened =
      session_->Open(subgroup_.get(), std::move(open), options.timeout);
  if (!opened.ok()) return opened.status();
  return Group(session_, *std::move(opened));
}

absl::StatusOr<Group> Group::Assemble(int64_t group_key, int group_size,
                                      std::optional<absl::Duration> timeout) {
  if (subgroup_ != nullptr) {
    return absl::FailedPreconditionError(
        "Only the group that connected can assemble others.");
  }
  v1::OpenGroup open;
  open.set_group_key(group_key);
  open.set_group_size(group_size);
  auto opened = session_->Open(nullptr, std::move(open), timeout);
  if (!opened.ok()) return opened.status();
  return Group(session_, *std::move(opened));
}

absl::StatusOr<Tensor> Group::Empty(Shape shape, DType dtype) {
  return session_->Empty(shape, dtype);
}

absl::StatusOr<int64_t> Group::Reform(const ReformOptions& options) {
  if (subgroup_ != nullptr) {
    return absl::FailedPreconditionError(
        "A subgroup cannot reform. Reform the group that connected, or make "
        "the subgroup again.");
  }
  if (options.min_size.value_or(1) < 1 ||
      options.timeout.value_or(absl::Seconds(1)) <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError(
        "Reform's min_size and timeout must be positive.");
  }
  if (absl::Status status =
          session_->Reform(options.min_size.value_or(0), options.timeout);
      !status.ok()) {
    return status;
  }
  return committed();
}

absl::StatusOr<int> Group::CountJoiners() { return session_->CountJoiners(); }

void Group::Abort(absl::string_view reason) {
  session_->Abort(subgroup_.get(), reason);
}

void Group::Close() {
  if (session_ == nullptr) return;
  subgroup_ ? session_->Close(*subgroup_) : session_->Close();
}

}  // namespace muster
