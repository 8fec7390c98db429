#include "muster/group.h"

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/api/call_specs.h"
#include "client/api/connect.h"
#include "client/session/session.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"

namespace muster {

using internal::Leaves;

absl::StatusOr<Group> Group::Connect(const ConnectOptions& options) {
  MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<client::Session> session,
                          client::Connect(options));
  return Group(std::move(session), nullptr);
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

std::vector<std::string> Group::members() const {
  return subgroup_ ? subgroup_->members : session_->members();
}

std::string Group::job() const { return session_->job(); }

absl::StatusOr<int> Group::RankOf(const RankOrName& member) const {
  if (!member.name) return member.rank;
  const std::vector<std::string> names = members();
  const auto found = std::ranges::find(names, *member.name);
  if (found == names.end()) return client::NoSuchMember(*member.name);
  return static_cast<int>(found - names.begin());
}

absl::Status Group::CheckPeers(const RankOrName& to,
                               const RankOrName& from) const {
  for (const RankOrName* peer : {&to, &from}) {
    MUSTER_ASSIGN_OR_RETURN(const int rank, RankOf(*peer));
    if ((rank < 0 || rank >= size()) && (peer == &to || rank != kAnyRank)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "There is no rank ", rank, " in a group of ", size(), "."));
    }
  }
  return absl::OkStatus();
}

int64_t Group::committed() const { return session_->position().committed; }
std::string Group::device() const { return session_->device(); }
std::optional<Gpu> Group::gpu() const { return session_->gpu(); }

absl::StatusOr<Group> Group::Subgroup(absl::Span<const int> ranks,
                                      const SubgroupOptions& options,
                                      CallSite site) {
  if (subgroup_ != nullptr &&
      (subgroup_->closed || epoch() != session_->position().epoch)) {
    return absl::FailedPreconditionError("The parent group has ended.");
  }
  // The daemon checks the arguments, so that the other members hear of a fault.
  v1::OpenGroup open;
  if (subgroup_ != nullptr) open.set_group(subgroup_->key);
  open.set_name(
      collectives::Printable(options.name, collectives::kMaxNameBytes));
  open.set_label(
      collectives::Printable(options.label, collectives::kMaxNameBytes));
  open.set_site(client::TextOf(site));
  open.set_keep_order(options.keep_order);
  const int count = size();
  for (const int member : ranks.subspan(0, 2 * static_cast<size_t>(count))) {
    const bool exists = member >= 0 && member < count;
    open.add_ranks(!exists     ? -1
                   : subgroup_ ? subgroup_->ranks[member]
                               : member);
  }
  MUSTER_ASSIGN_OR_RETURN(
      auto opened,
      session_->Open(subgroup_.get(), std::move(open), options.timeout));
  return Group(session_, std::move(opened));
}

absl::StatusOr<Group> Group::Split(std::optional<int64_t> color, int64_t key,
                                   const SubgroupOptions& options,
                                   CallSite site) {
  const std::vector<int64_t> own = {color.has_value(), color.value_or(0), key};
  MUSTER_ASSIGN_OR_RETURN(
      const Tensor gathered,
      AllGather(own, {.name = "split", .timeout = options.timeout}, site));
  const absl::Span<const int64_t> all = gathered.values<int64_t>();
  const auto row_of = [&](int member) {
    return all.subspan(member * own.size(), own.size());
  };
  std::vector<int> ranks;
  for (int member = 0; member < size(); ++member) {
    if (color ? row_of(member)[0] != 0 && row_of(member)[1] == *color
              : member == rank())
      ranks.push_back(member);
  }
  std::ranges::stable_sort(ranks, {},
                           [&](int member) { return row_of(member)[2]; });
  SubgroupOptions ordered = options;
  ordered.keep_order = true;
  return Subgroup(ranks, ordered, site);
}

absl::StatusOr<Group> Group::Assemble(int64_t group_key, int group_size,
                                      std::optional<absl::Duration> timeout,
                                      CallSite site) {
  if (subgroup_ != nullptr) {
    return absl::FailedPreconditionError(
        "Only the group that connected can assemble others.");
  }
  v1::OpenGroup open;
  open.set_group_key(group_key);
  open.set_group_size(group_size);
  open.set_site(client::TextOf(site));
  MUSTER_ASSIGN_OR_RETURN(auto opened,
                          session_->Open(nullptr, std::move(open), timeout));
  return Group(session_, std::move(opened));
}

AnyFuture Group::Start(client::CallSpec spec) {
  spec.subgroup = subgroup_;
  return {session_, session_->Start(std::move(spec))};
}

template <typename Options>
AnyFuture Group::Start(const Leaves& leaves, Form form,
                       const Options& options) {
  const absl::StatusOr<int> root = RankOf(form.root);
  form.root = root.value_or(client::kNoRank);
  client::CallSpec spec = client::SpecOf(*this, leaves, form, options);
  if (!root.ok()) spec.refusal = root.status();
  return Start(std::move(spec));
}
template AnyFuture Group::Start(const Leaves&, Form, const ScanOptions&);
template AnyFuture Group::Start(const Leaves&, Form, const CallOptions&);
template AnyFuture Group::Start(const Leaves&, Form, const GatherOptions&);
template AnyFuture Group::Start(const Leaves&, Form, const ReduceOptions&);
template AnyFuture Group::Start(const Leaves&, Form, const BroadcastOptions&);
template AnyFuture Group::Start(const Leaves&, Form, const ScatterOptions&);
template AnyFuture Group::Start(const Leaves&, Form, const SendOptions&);
template AnyFuture Group::Start(const Leaves&, Form, const RecvOptions&);

absl::StatusOr<std::vector<Tensor>> Group::AllToAllParts(
    absl::Span<const TensorView> parts, const CallOptions& options,
    CallSite site) {
  std::vector<int64_t> lengths;
  client::CallSpec spec =
      client::SpecOf({Kind::kAllToAll, kWaits, site}, options);
  spec.inputs = parts;
  spec.sizes = &lengths;
  spec.refusal = client::DescribeParts(parts, size(), spec.descriptor);
  MUSTER_ASSIGN_OR_RETURN(const Tensor joined,
                          Future<Tensor>(Start(std::move(spec)), {}).Get());
  std::vector<Tensor> received;
  received.reserve(lengths.size());
  int64_t begin = 0;
  for (const int64_t length : lengths) {
    received.push_back(joined.Slice(0, begin, begin + length));
    begin += length;
  }
  return received;
}

absl::Status Group::Barrier(const CallOptions& options, CallSite site) {
  return Start(client::SpecOf({Kind::kBarrier, kWaits, site}, options)).Wait();
}

AnyFuture Group::BarrierAsync(const CallOptions& options, CallSite site) {
  return Start(client::SpecOf({Kind::kBarrier, !kWaits, site}, options));
}

absl::Status Group::Refuse(const absl::Status& reason,
                           const CallOptions& options, CallSite site) {
  client::CallSpec spec =
      client::SpecOf({Kind::kUnspecified, kWaits, site}, options);
  spec.refusal =
      reason.ok() ? absl::InvalidArgumentError("it gave no reason") : reason;
  return Start(std::move(spec)).Wait();
}

absl::StatusOr<bool> Group::Commit(bool ok, const CallOptions& options,
                                   CallSite site) {
  client::CallSpec spec =
      client::SpecOf({Kind::kCommit, kWaits, site}, options);
  spec.descriptor.set_vote(ok);
  const AnyFuture vote = Start(std::move(spec));
  MUSTER_RETURN_IF_ERROR(vote.Wait());
  return vote.call_->facts().verdict;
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
  std::vector<int> excluded;
  for (const RankOrName& member : options.exclude) {
    const absl::StatusOr<int> other = RankOf(member);
    if (!other.ok())
      return collectives::Invalid(
          "Bad argument in reform: ", other.status().message(), ".");
    if (*other < 0 || *other >= size() || *other == rank()) {
      return collectives::Invalid("Bad argument in reform: rank ", *other,
                                  " is no other member of a group of ", size(),
                                  ", and cannot be excluded.");
    }
    excluded.push_back(*other);
  }
  MUSTER_RETURN_IF_ERROR(session_->Reform(options.min_size.value_or(0),
                                          options.timeout, excluded));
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
