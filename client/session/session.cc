#include "client/session/session.h"

#include <google/protobuf/arena.h>
#include <unistd.h>

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/os/fork_guard.h"
#include "client/os/interruption.h"
#include "client/session/route_choice.h"
#include "cluster/spec/environment.h"
#include "cluster/spec/release.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"
#include "collectives/folding/fold_area.h"
#include "collectives/tensor/shape.h"

namespace muster::client {

std::shared_ptr<Session> Session::Create(std::unique_ptr<Channel> channel,
                                         std::string address,
                                         absl::Duration timeout,
                                         ExtraChecks checks) {
  return {new Session(std::move(channel), std::move(address), timeout, checks),
          [](Session* session) {
            if (session->CheckProcess().ok()) delete session;
          }};
}

Session::Session(std::unique_ptr<Channel> channel, std::string address,
                 absl::Duration timeout, ExtraChecks checks)
    : generation_(ForkGeneration()),
      timeout_(timeout),
      checks_(checks),
      connection_(std::move(channel), std::move(address), *this),
      host_(connection_),
      calls_(connection_, [this] { held_.Recheck(); }),
      watches_(connection_),
      stack_responder_(connection_, calls_),
      held_(
          [this](CallSpec spec, const std::shared_ptr<Call>& call) {
            spec.refusal.Update(CheckNoCapture(spec));
            Submit(std::move(spec), call);
          },
          [this](Claim::Order order) {
            const MutexLock lock(connection_.mutex);
            calls_.ReportOverdue(order);
          }) {
  connection_.Start();
}

Session::~Session() {
  Close();
  connection_.Join();
}

absl::Status Session::CheckProcess() const {
  if (generation_ == ForkGeneration()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "A group belongs to the process that connected it, and this is a forked "
      "child.");
}

absl::Status Session::Attach(v1::Attach attach) {
  attach.set_host(
      collectives::Printable(cluster::HostName(), collectives::kMaxNameBytes));
  attach.set_pid(getpid());
  attach.set_pulses(true);
  attach.set_stacks(true);
  attach.set_fold_version(collectives::FoldArea::kVersion);
  v1::Request request;
  *request.mutable_attach() = std::move(attach);
  const MutexLock lock(connection_.mutex);
  absl::Status status = Join(request);
  job_ = joined_.job();
  device_ = joined_.device();
  if (!joined_.gpu_bus_id().empty())
    gpu_ = GpuMemoryClient::Open(connection_, joined_);
  return status;
}

absl::Status Session::Reform(int min_size,
                             std::optional<absl::Duration> timeout,
                             absl::Span<const int> excluded) {
  MUSTER_RETURN_IF_ERROR(CheckProcess());
  v1::Request request;
  request.mutable_reform()->mutable_exclude()->Add(excluded.begin(),
                                                   excluded.end());
  request.mutable_reform()->set_min_size(min_size);
  request.mutable_reform()->set_timeout_seconds(
      absl::ToDoubleSeconds(timeout.value_or(timeout_)));
  const MutexLock lock(connection_.mutex);
  request.mutable_reform()->set_repeats(join_interrupted_at_ ==
                                        connection_.last_id());
  if (!joining_) calls_.OutdateHeld();
  MUSTER_RETURN_IF_ERROR(Join(request));
  // They would keep the next epoch's calls from their buffers.
  connection_.Await([this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(connection_.mutex) {
    return !calls_.has_outdated();
  });
  return absl::OkStatus();
}

absl::Status Session::Join(v1::Request& request) {
  if (std::exchange(joining_, true)) {
    return absl::FailedPreconditionError(
        "Another thread is in Reform already.");
  }
  ++joins_unanswered_;
  connection_.Send(request);
  const Connection::WaitEnd end = connection_.AwaitOrInterruption(
      [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(connection_.mutex) {
        return joins_unanswered_ == 0;
      },
      absl::InfiniteDuration());
  joining_ = false;
  join_interrupted_at_.reset();
  if (end == Connection::WaitEnd::kCondition) return join_result_;
  if (end == Connection::WaitEnd::kOther) return connection_.error();
  join_interrupted_at_ = connection_.last_id();
  return Interrupted();
}

bool Session::may_ask_again() {
  const MutexLock lock(connection_.mutex);
  return may_ask_again_;
}

bool Session::heard() {
  const MutexLock lock(connection_.mutex);
  return connection_.heard();
}

void Session::Own(std::shared_ptr<void> daemons) {
  const MutexLock lock(connection_.mutex);
  daemons_ = std::move(daemons);
}

Position Session::position() {
  if (!CheckProcess().ok()) return ABSL_TS_UNCHECKED_READ(calls_).position();
  const MutexLock lock(connection_.mutex);
  return calls_.position();
}

std::vector<std::string> Session::members() {
  if (!CheckProcess().ok()) return ABSL_TS_UNCHECKED_READ(calls_).members();
  const MutexLock lock(connection_.mutex);
  return calls_.members();
}

std::optional<Gpu> Session::gpu() const {
  return gpu_ ? std::optional(Gpu{gpu_->gpu()}) : std::nullopt;
}

std::shared_ptr<Call> Session::Start(CallSpec spec) {
  auto call = std::make_shared<Call>();
  call->status = CheckProcess();
  if (!call->status.ok()) {
    call->done = true;
    return call;
  }
  call->subgroup = std::move(spec.subgroup);
  call->site = spec.site;
  if (spec.is_ordered()) {
    call->order = call->subgroup ? Claim::Order{call->subgroup.get()} : this;
  }
  // The daemon numbers calls as they come, so none may pass another.
  const bool behind = held_.HoldsAny(call->order);
  if (spec.refusal.ok()) spec.refusal = CheckNoCapture(spec);
  if (spec.refusal.ok()) spec.refusal = call->ClaimMemory(spec, behind);
  if (!behind && !call->claim.waiting()) {
    Submit(std::move(spec), call);
    return call;
  }
  if (!spec.timeout) spec.timeout = timeout_;
  {
    const MutexLock lock(connection_.mutex);
    calls_.NoteHeld(*call);
  }
  held_.Add(std::move(spec), call);
  return call;
}

void Session::Submit(CallSpec spec, const std::shared_ptr<Call>& call) {
  const bool awaited = spec.awaited;
  // A list would otherwise cost two allocations for each tensor.
  google::protobuf::Arena arena;
  v1::Request& request = *v1::Request::default_instance().New(&arena);
  v1::Call& message = *request.mutable_call();
  message.set_timeout_seconds(absl::ToDoubleSeconds(timeout_));
  const bool is_collective = !spec.is_point_to_point();
  if (spec.refusal.ok()) spec.refusal = checks_.Apply(spec);
  if (spec.refusal.ok() && spec.descriptor.collective() == v1::CHECK_EQUAL)
    spec.refusal = ReplaceInputsByDigests(spec);
  if (spec.refusal.ok()) spec.refusal = call->Adapt(spec);
  absl::StatusOr<std::unique_ptr<TensorRoute>> route =
      spec.refusal.ok() ? ChooseRoute(host_, gpu_.get(), spec, call->tensors())
                        : spec.refusal;
  spec.refusal = route.status();
  absl::Status refusal = call->Describe(std::move(spec), message);
  if (refusal.ok()) refusal = (*route)->Stage(call->tensors());
  // A call with a bad argument still takes its turn, so that all hear of it.
  if (!refusal.ok()) call->Refuse(refusal, message);

  const MutexLock lock(connection_.mutex);
  if (!refusal.ok() && route.ok()) (*route)->Release();
  call->SetRoute(refusal.ok() ? *std::move(route)
                              : std::make_unique<HostCall>(host_));
  if (is_collective) stack_responder_.NoteCaller(*call);
  call->in_background =
      !is_collective && stack_responder_.ShowsAnother(call->caller);
  message.set_asynchronous(!awaited || call->in_background);
  calls_.Send(call, request);
  if (!awaited) connection_.ReadInBackground();
}

bool Session::Wait(const Call& call, absl::Duration most, Until until) {
  if (call.done || !CheckProcess().ok()) return true;
  const MutexLock lock(connection_.mutex);
  const auto is_done = [&] { return call.done.load(); };
  const auto is_far_enough = [&] {
    return call.done || (until == Until::kAgreed && call.planned);
  };
  ++call.waiters;
  const absl::Cleanup stop_waiting = [&] { --call.waiters; };
  if (connection_.AwaitOrInterruption(is_far_enough, most) ==
      Connection::WaitEnd::kInterruption) {
    if (!call.done) calls_.Cancel(call);
    connection_.Await(is_done);
  }
  // A held call outlasts the connection by a moment.
  if (!connection_.error().ok()) connection_.AwaitWithoutReading(is_done);
  return is_far_enough();
}

void Session::WhenDone(Call& call, std::function<void()> notify) {
  if (CheckProcess().ok()) {
    const MutexLock lock(connection_.mutex);
    if (!call.done) return call.on_done.push_back(std::move(notify));
  }
  notify();
}

void Session::Report(Call& check, CheckEvent event) {
  if (!CheckProcess().ok()) return;
  const MutexLock lock(connection_.mutex);
  calls_.Report(check, event);
}

void Session::StartWatch(const std::shared_ptr<Watch>& watch) {
  if (!CheckProcess().ok()) return;
  const MutexLock lock(connection_.mutex);
  watches_.Add(watch, calls_.ErrorOf(watch->subgroup.get()));
}

void Session::SendHeard(const Watch& watch) {
  if (!CheckProcess().ok()) return;
  const MutexLock lock(connection_.mutex);
  watches_.SendHeard(watch);
}

void Session::AwaitAllHeard(const Watch& watch) {
  if (!CheckProcess().ok() || !watch.broken) return;
  const auto left = [&] {
    return watch.patience_ends - cluster::MonotonicNow();
  };
  {
    const MutexLock lock(connection_.mutex);
    if (connection_.Await([&] { return watch.all_heard.load(); }, left()))
      return;
  }
  absl::SleepFor(left());  // The connection has ended.
}

absl::Duration Session::patience() {
  const MutexLock lock(connection_.mutex);
  return watches_.patience();
}

void Session::Cancel(const Call& call) {
  if (call.done || !CheckProcess().ok()) return;
  const MutexLock lock(connection_.mutex);
  calls_.Cancel(call);
}

void Session::Abort(const Subgroup* subgroup, absl::string_view reason) {
  if (!CheckProcess().ok()) return;
  const MutexLock lock(connection_.mutex);
  if (calls_.ErrorOf(subgroup).ok()) calls_.Abort(subgroup, reason);
}

void Session::AnnounceLeaving(const Subgroup* subgroup) {
  if (!CheckProcess().ok()) return;
  v1::Request request;
  request.mutable_abort()->set_group(KeyOf(subgroup));
  request.mutable_abort()->set_leaves(true);
  const MutexLock lock(connection_.mutex);
  if (calls_.ErrorOf(subgroup).ok()) connection_.Send(request);
}

absl::StatusOr<std::shared_ptr<const Subgroup>> Session::Open(
    const Subgroup* parent, v1::OpenGroup open,
    std::optional<absl::Duration> timeout) {
  MUSTER_RETURN_IF_ERROR(CheckProcess());
  // To the daemon, 0 is the default. It tells all members of a negative one.
  if (timeout == absl::ZeroDuration()) timeout = -absl::Seconds(1);
  const auto call = std::make_shared<Call>();
  call->SetRoute(std::make_unique<HostCall>(host_));
  {
    const MutexLock lock(connection_.mutex);
    MUSTER_RETURN_IF_ERROR(calls_.ErrorOf(parent));
    open.set_id(calls_.Add(call));
    open.set_timeout_seconds(absl::ToDoubleSeconds(timeout.value_or(timeout_)));
    v1::Request request;
    *request.mutable_open_group() = std::move(open);
    connection_.Send(request);
  }
  Wait(*call, absl::InfiniteDuration());
  if (call->status.ok()) return call->subgroup;
  if (call->subgroup != nullptr) Close(*call->subgroup);
  const MutexLock lock(connection_.mutex);
  return connection_.error().ok() ? call->status : calls_.ErrorOf(parent);
}

void Session::Close(const Subgroup& subgroup, bool failed) {
  if (!CheckProcess().ok() || subgroup.closed.exchange(true)) return;
  v1::Request request;
  request.mutable_close_group()->set_group(subgroup.key);
  request.mutable_close_group()->set_failed(failed);
  const MutexLock lock(connection_.mutex);
  connection_.Send(request);
}

absl::StatusOr<int> Session::CountJoiners() {
  MUSTER_RETURN_IF_ERROR(CheckProcess());
  v1::Request request;
  request.mutable_count_joiners();
  const MutexLock lock(connection_.mutex);
  connection_.Send(request);
  const int64_t asked = ++counts_asked_;
  const auto answered = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(connection_.mutex) {
    return counts_answered_ >= asked;
  };
  if (!connection_.Await(answered)) return connection_.error();
  return joiners_;
}

absl::StatusOr<Tensor> Session::Empty(const Shape& shape, DType dtype) {
  MUSTER_RETURN_IF_ERROR(CheckProcess());
  MUSTER_ASSIGN_OR_RETURN(const int64_t bytes,
                          collectives::CheckedBytes(dtype, shape));
  return gpu_ ? gpu_->Empty(shape, dtype, bytes)
              : host_.Empty(shape, dtype, bytes);
}

void Session::Close() {
  if (!CheckProcess().ok()) return;
  std::shared_ptr<void> daemons;  // They are stopped without the lock.
  const MutexLock lock(connection_.mutex);
  if (gpu_ != nullptr) gpu_->DropIdleStaging();
  connection_.Close();
  daemons = std::move(daemons_);
}

void Session::OnReply(const v1::Reply& reply) {
  connection_.mutex.AssertHeld();
  if (reply.has_joiners()) {
    joiners_ = reply.joiners().count();
    ++counts_answered_;
  } else if (reply.has_joined()) {
    --joins_unanswered_;
    const v1::Joined& joined = reply.joined();
    join_result_ =
        joined.has_error() ? Decode(joined.error()) : absl::OkStatus();
    // It has ignored a job's name, and whatever else it does not know.
    if (join_result_.ok() && joined.release().empty()) {
      join_result_ = absl::FailedPreconditionError(
          absl::StrCat("The daemon is of muster ", cluster::DescribeRelease(""),
                       ", which cannot serve an SDK of muster ",
                       cluster::Release(), ". Upgrade the daemon."));
    }
    may_ask_again_ = joined.transient();
    if (join_result_.ok()) calls_.OnJoined(joined_ = joined);
  } else if (reply.has_stack_query()) {
    stack_responder_.OnQuery();
  } else if (reply.has_broken()) {
    watches_.OnBroken(reply.broken());
  } else if (reply.has_all_heard()) {
    watches_.OnAllHeard(reply.all_heard());
  } else {
    calls_.OnReply(reply);
  }
}

absl::Status Session::ExplainLoss(absl::string_view event) const {
  connection_.mutex.AssertHeld();
  if (joined_.size() == 0)
    return absl::UnavailableError(absl::StrCat("The ", event));
  return collectives::Fault(
      absl::StatusCode::kUnavailable,
      absl::StrCat(
          "Peer lost: ", collectives::FormatRanks(joined_.local_ranks()), " (",
          joined_.task(), ") cannot go on, as this replica's ", event),
      joined_.local_ranks());
}

void Session::OnLost() {
  connection_.mutex.AssertHeld();
  calls_.OnLost();
  watches_.OnLost([this](const Subgroup* subgroup) {
    connection_.mutex.AssertHeld();
    return calls_.ErrorOf(subgroup);
  });
}

bool Session::HasCalls() const {
  connection_.mutex.AssertHeld();
  return !calls_.empty();
}

Connection::Work Session::DoSomeWork() {
  connection_.mutex.AssertHeld();
  return calls_.DoSomeWork();
}

void Session::ReleaseUnusedMemory() {
  host_.ReleaseUnused();
  if (gpu_ != nullptr) gpu_->ReleaseUnused();
}

}  // namespace muster::client
