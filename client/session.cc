// What the replica asks of its daemon. session_replies.cc has the other half.

#include "client/session.h"

#include <google/protobuf/arena.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/fork_guard.h"
#include "client/gpu/gpu_call.h"
#include "client/interruption.h"
#include "client/shared_memory.h"
#include "cluster/background_thread.h"
#include "collectives/fault.h"
#include "collectives/limits.h"
#include "collectives/shape.h"

namespace muster::client {
namespace {

// The longest that the session goes without a look at its daemon.
constexpr absl::Duration kPeriod = absl::Milliseconds(50);
constexpr absl::Duration kCloseTimeout = absl::Seconds(1);
// Inputs go with their calls while those in flight add up to less than this.
constexpr int64_t kMostEagerBytes = int64_t{8} << 20;

void Describe(const SharedBuffers::Place& place, v1::Place& message) {
  message.set_buffer(place.buffer);
  message.set_offset(place.offset);
}

absl::Status Closed() {
  return absl::FailedPreconditionError("The group has been closed.");
}

}  // namespace

std::shared_ptr<Session> Session::Create(std::unique_ptr<Channel> channel,
                                         std::string address,
                                         absl::Duration timeout) {
  return {new Session(std::move(channel), std::move(address), timeout),
          [](Session* session) {
            if (session->CheckProcess().ok()) delete session;
          }};
}

Session::Session(std::unique_ptr<Channel> channel, std::string address,
                 absl::Duration timeout)
    : generation_(ForkGeneration()),
      address_(std::move(address)),
      timeout_(timeout),
      channel_(std::move(channel)),
      clock_(2 * kPeriod),
      held_(std::bind_front(&Session::Submit, this),
            std::bind_front(&Session::ReportOverdue, this)) {
  background_ = cluster::StartBackgroundThread([this] { RunBackground(); });
}

Session::~Session() {
  Close();
  background_.join();
}

absl::Status Session::CheckProcess() const {
  if (generation_ == ForkGeneration()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "A group belongs to the process that connected it, and this is a forked "
      "child.");
}

absl::Status Session::Attach(const std::string& device,
                             absl::Duration timeout) {
  std::array<char, HOST_NAME_MAX + 1> host = {};
  gethostname(host.data(), host.size() - 1);
  v1::Request request;
  v1::Attach& attach = *request.mutable_attach();
  attach.set_device(collectives::Printable(device, collectives::kMaxNameBytes));
  attach.set_timeout_seconds(absl::ToDoubleSeconds(timeout));
  attach.set_host(collectives::Printable(host.data(), host.size()));
  attach.set_pid(getpid());
  attach.set_pulses(true);
  Lock lock(mutex_);
  absl::Status status = Join(lock, request);
  device_ = joined_.device();
  if (!joined_.gpu_bus_id().empty()) FindGpu();
  return status;
}

absl::Status Session::Reform(int min_size,
                             std::optional<absl::Duration> timeout) {
  if (absl::Status status = CheckProcess(); !status.ok()) return status;
  v1::Request request;
  request.mutable_reform()->set_min_size(min_size);
  request.mutable_reform()->set_timeout_seconds(
      absl::ToDoubleSeconds(timeout.value_or(timeout_)));
  Lock lock(mutex_);
  request.mutable_reform()->set_repeats(join_interrupted_at_ == ids_);
  if (!joining_) outdated_.merge(unsent_);
  absl::Status status = Join(lock, request);
  // They would keep the next epoch's calls from their buffers.
  if (status.ok()) Await(lock, [this] { return outdated_.empty(); });
  return status;
}

absl::Status Session::Join(Lock& lock, v1::Request& request) {
  if (joining_) {
    return absl::FailedPreconditionError(
        "Another thread is in Reform already.");
  }
  joining_ = true;
  ++joins_unanswered_;
  Send(request);
  bool interrupted = false;
  Await(
      lock, [this] { return joins_unanswered_ == 0; }, absl::InfiniteDuration(),
      interrupted);
  joining_ = false;
  join_interrupted_at_ = interrupted ? std::optional(ids_) : std::nullopt;
  if (interrupted) return Interrupted();
  return joins_unanswered_ == 0 ? join_result_ : error_;
}

bool Session::heard() {
  const Lock lock(mutex_);
  return heard_.has_value();
}

void Session::Own(std::shared_ptr<void> daemons) {
  const Lock lock(mutex_);
  daemons_ = std::move(daemons);
}

Session::Place Session::place() {
  if (!CheckProcess().ok()) return place_;
  const Lock lock(mutex_);
  return place_;
}

std::shared_ptr<Call> Session::Start(CallSpec spec) {
  auto call = std::make_shared<Call>();
  call->status = CheckProcess();
  if (!call->status.ok()) {
    call->done = true;
    return call;
  }
  call->subgroup = std::move(spec.subgroup);
  if (spec.is_ordered()) {
    call->order = call->subgroup ? Claim::Order{call->subgroup.get()} : this;
  }
  // The daemon numbers calls as they come, so none may pass another.
  const bool behind = held_.HoldsAny(call->order);
  if (spec.refusal.ok()) spec.refusal = call->ClaimMemory(spec, behind);
  if (behind || call->claim.waiting()) {
    Hold(std::move(spec), call);
  } else {
    Submit(std::move(spec), call);
  }
  return call;
}

void Session::Hold(CallSpec spec, const std::shared_ptr<Call>& call) {
  if (!spec.timeout) spec.timeout = timeout_;
  {
    const Lock lock(mutex_);
    unsent_.insert(call.get());
  }
  held_.Add(std::move(spec), call);
}

// The daemon does not know of a held call. So when the time of one runs out,
// the call that it waits for times out, and names whoever holds it up.
void Session::ReportOverdue(Claim::Order order) {
  const Lock lock(mutex_);
  uint64_t oldest = UINT64_MAX;
  for (const auto& [id, call] : calls_) {
    if (call->order == order) oldest = std::min(oldest, id);
  }
  if (oldest == UINT64_MAX) return;
  v1::Request request;
  request.mutable_cancel()->set_call(oldest);
  request.mutable_cancel()->set_overdue(true);
  Send(request);
}

void Session::Submit(CallSpec spec, const std::shared_ptr<Call>& call) {
  const bool awaited = spec.awaited;
  // A list would otherwise cost two allocations for each tensor.
  google::protobuf::Arena arena;
  v1::Request& request = *v1::Request::default_instance().New(&arena);
  v1::Call& message = *request.mutable_call();
  message.set_timeout_seconds(absl::ToDoubleSeconds(timeout_));
  message.set_asynchronous(!awaited);
  if (spec.refusal.ok()) spec.refusal = call->Adapt(spec);
  if (spec.refusal.ok()) spec.refusal = Route(spec, *call);
  call->Prepare(std::move(spec), message);
  if (call->gpu != nullptr) {
    if (const absl::Status status = Stage(*call); !status.ok())
      call->Refuse(status, message);
  }

  const Lock lock(mutex_);
  if (const absl::Status error = Admit(*call); !error.ok()) {
    // A commit on a group that is already broken is false, without a vote.
    const bool is_false = call->is_commit && !absl::IsFailedPrecondition(error);
    End(*call, is_false ? absl::OkStatus() : error);
    changed_.notify_all();
    return;
  }
  call->id = ++ids_;
  message.set_id(call->id);
  calls_[call->id] = call;
  if (call->gpu != nullptr) {
    call->gpu->Describe(*gpu_link_, message);
    Send(request);
  } else {
    SendOnHost(*call, request);
  }
  if (!awaited && !driving_) background_wake_.notify_one();
}

absl::Status Session::Admit(const Call& call) {
  absl::Status error = ErrorOf(call.subgroup.get());
  if (unsent_.empty() && outdated_.empty()) return error;
  unsent_.erase(&call);
  if (outdated_.erase(&call) > 0) {
    const auto breakage = breakages_.find(call.order);
    if (breakage != breakages_.end()) error.Update(breakage->second);
    error.Update(absl::CancelledError(
        "Abort: this replica called Reform while the call waited for its turn "
        "at a buffer."));
  }
  if (unsent_.empty() && outdated_.empty()) breakages_.clear();
  return error;
}

void Session::SendOnHost(Call& call, v1::Request& request) {
  const int64_t bytes = call.inputs.size();
  const int64_t inline_bytes =
      call.subgroup ? call.subgroup->inline_bytes : joined_.inline_bytes();
  const std::byte* const contiguous = call.inputs.contiguous_data();
  std::vector<std::byte> packed;
  absl::Span<const std::byte> data;
  if (bytes <= inline_bytes && eager_bytes_ < kMostEagerBytes) {
    call.eager_bytes = bytes;
    eager_bytes_ += bytes;
    if (contiguous == nullptr) {
      packed.resize(bytes);
      call.inputs.Read({.run = bytes}, packed.data());
    }
    data = {contiguous ? contiguous : packed.data(),
            static_cast<size_t>(bytes)};
  } else {
    call.input_place = buffers_.Find(contiguous, bytes);
  }
  // The daemon copies nothing from a place to itself.
  call.output_place =
      call.keeps_input
          ? call.input_place
          : buffers_.Find(call.outputs.contiguous_data(), call.outputs.size());
  v1::Call& message = *request.mutable_call();
  if (call.input_place)
    Describe(*call.input_place, *message.mutable_input_place());
  if (call.output_place)
    Describe(*call.output_place, *message.mutable_output_place());
  Send(request, data);
}

bool Session::Wait(const Call& call, absl::Duration most) {
  if (call.done || !CheckProcess().ok()) return true;
  Lock lock(mutex_);
  const auto is_done = [&] { return call.done.load(); };
  bool interrupted = false;
  if (!Await(lock, is_done, most, interrupted) && interrupted) {
    lock.unlock();
    Cancel(call);
    lock.lock();
    Await(lock, is_done);
  }
  // A held call outlasts the session by a moment.
  if (!error_.ok()) changed_.wait(lock, is_done);
  return call.done;
}

void Session::WhenDone(Call& call, std::function<void()> notify) {
  if (CheckProcess().ok()) {
    const Lock lock(mutex_);
    if (!call.done) return call.on_done.push_back(std::move(notify));
  }
  notify();
}

void Session::Cancel(const Call& call) {
  if (call.done || !CheckProcess().ok()) return;
  const Lock lock(mutex_);
  if (unsent_.contains(&call)) {
    return SendAbort(
        call.subgroup.get(),
        "it cancelled a call that waited for its turn at a buffer");
  }
  v1::Request request;
  request.mutable_cancel()->set_call(call.id);
  Send(request);
}

absl::Status Session::ErrorOf(const Subgroup* subgroup) const {
  if (closing_by_ || (subgroup != nullptr && subgroup->closed)) return Closed();
  if (error_.ok() || subgroup == nullptr) return error_;
  const std::vector<int> lost = RanksAtFault(error_);
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(subgroup->ranks); ++rank) {
    if (std::count(lost.begin(), lost.end(), subgroup->ranks[rank]) > 0)
      ranks.push_back(rank);
  }
  return collectives::Fault(error_.code(), error_.message(), ranks);
}

void Session::Abort(const Subgroup* subgroup, absl::string_view reason) {
  if (!CheckProcess().ok()) return;
  const Lock lock(mutex_);
  if (ErrorOf(subgroup).ok()) SendAbort(subgroup, reason);
}

void Session::SendAbort(const Subgroup* subgroup, absl::string_view reason) {
  v1::Request request;
  request.mutable_abort()->set_reason(
      collectives::Printable(reason, collectives::kMaxReasonBytes));
  if (subgroup != nullptr) request.mutable_abort()->set_group(subgroup->key);
  Send(request);
}

absl::StatusOr<std::shared_ptr<const Subgroup>> Session::Open(
    const Subgroup* parent, v1::OpenGroup open,
    std::optional<absl::Duration> timeout) {
  if (absl::Status status = CheckProcess(); !status.ok()) return status;
  // To the daemon, 0 is the default. It tells all members of a negative one.
  if (timeout == absl::ZeroDuration()) timeout = -absl::Seconds(1);
  const auto call = std::make_shared<Call>();
  {
    const Lock lock(mutex_);
    if (absl::Status status = ErrorOf(parent); !status.ok()) return status;
    call->id = ++ids_;
    calls_[call->id] = call;
    open.set_id(call->id);
    open.set_timeout_seconds(absl::ToDoubleSeconds(timeout.value_or(timeout_)));
    v1::Request request;
    *request.mutable_open_group() = std::move(open);
    Send(request);
  }
  Wait(*call, absl::InfiniteDuration());
  if (call->status.ok()) return call->subgroup;
  if (call->subgroup != nullptr) Close(*call->subgroup);
  const Lock lock(mutex_);
  return error_.ok() ? call->status : ErrorOf(parent);
}

void Session::Close(const Subgroup& subgroup, bool failed) {
  if (!CheckProcess().ok() || subgroup.closed.exchange(true)) return;
  v1::Request request;
  request.mutable_close_group()->set_group(subgroup.key);
  request.mutable_close_group()->set_failed(failed);
  const Lock lock(mutex_);
  Send(request);
}

absl::StatusOr<int> Session::CountJoiners() {
  if (absl::Status status = CheckProcess(); !status.ok()) return status;
  v1::Request request;
  request.mutable_count_joiners();
  Lock lock(mutex_);
  Send(request);
  const int64_t asked = ++counts_asked_;
  if (!Await(lock, [&] { return counts_answered_ >= asked; })) return error_;
  return joiners_;
}

absl::StatusOr<Tensor> Session::Empty(const Shape& shape, DType dtype) {
  if (absl::Status status = CheckProcess(); !status.ok()) return status;
  const absl::StatusOr<int64_t> bytes = collectives::CheckedBytes(dtype, shape);
  if (!bytes.ok()) return bytes.status();
  if (gpu_link_ != nullptr) return EmptyOnGpu(shape, dtype, *bytes);
  // The kernel gives a memfd its pages only as they are touched, and has no way
  // to refuse them then. So ask it first whether it could give this many.
  if (absl::StatusOr<Tensor> trial = Tensor::Empty(shape, dtype); !trial.ok()) {
    return trial;
  }
  const int64_t size = std::max<int64_t>(*bytes, 1);
  const proto::UniqueFd memory =
      proto::CreateSharedMemory("muster-buffer", size);
  const std::shared_ptr<SharedMemory> mapping =
      memory.valid() ? SharedMemory::Map(memory.get(), size) : nullptr;
  if (mapping == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "Cannot share ", size, " bytes: ", std::strerror(errno), "."));
  }
  Tensor tensor(mapping->data(), dtype, shape, {}, mapping);

  Lock lock(mutex_);
  if (!error_.ok()) return error_;
  if (channel_->staging() == nullptr) return tensor;
  ReleaseUnusedBuffers();
  const uint64_t id = ++ids_;
  // It works as ordinary memory too, should the socket be full.
  if (!channel_->Share(id, memory.get())) return tensor;
  if (absl::Status status = AwaitShared(lock, id).status(); !status.ok())
    return status;
  buffers_.Add(id, mapping);
  return tensor;
}

absl::StatusOr<std::string> Session::AwaitShared(Lock& lock, uint64_t id) {
  if (!Await(lock, [&] { return share_results_.contains(id); })) return error_;
  return std::move(share_results_.extract(id).mapped());
}

void Session::ReleaseUnusedBuffers() {
  if (shares_gpu_) gpu_link_->Tidy(cluster::MonotonicNow());
  for (const uint64_t buffer : buffers_.TakeUnused()) {
    v1::Request request;
    request.mutable_unshare()->set_buffer(buffer);
    Send(request);
  }
}

void Session::Close() {
  if (!CheckProcess().ok()) return;
  Lock lock(mutex_);
  if (gpu_link_ != nullptr) DropIdleStaging(lock);
  if (!closing_by_) {
    closing_by_ = cluster::MonotonicNow() + kCloseTimeout;
    v1::Request request;
    request.mutable_leave();
    Send(request);
  }
  // The daemon answers by ending the session, and the device is free by then.
  Await(lock, [] { return false; });
  error_ = Closed();
  const std::shared_ptr<void> daemons = std::move(daemons_);
  lock.unlock();
}

void Session::Send(v1::Request& request, absl::Span<const std::byte> data) {
  if (channel_ != nullptr) channel_->Send(request, data);
}

// Returns whether the condition holds. It waits no longer than the session
// lasts.
bool Session::Await(Lock& lock, absl::FunctionRef<bool()> condition,
                    absl::Duration most) {
  const absl::Time limit = cluster::MonotonicNow() + most;
  while (!condition() && error_.ok()) {
    if (!driving_) {
      Drive(lock, condition, limit);
      if (!calls_.empty()) background_wake_.notify_one();
      break;
    }
    const absl::Duration left = limit - cluster::MonotonicNow();
    if (left <= absl::ZeroDuration()) break;
    changed_.wait_for(
        lock, absl::ToChronoNanoseconds(std::min(left, absl::Hours(1))));
  }
  return condition();
}

bool Session::Await(Lock& lock, absl::FunctionRef<bool()> condition,
                    absl::Duration most, bool& interrupted) {
  if (!Interruption::IsPossible()) return Await(lock, condition, most);
  for (; !Await(lock, condition, std::min(most, Interruption::kPeriod));
       most -= Interruption::kPeriod) {
    if (!error_.ok() || most <= Interruption::kPeriod) return false;
    lock.unlock();
    interrupted = Interruption::HasCome();
    lock.lock();
    if (interrupted) return false;
  }
  return true;
}

void Session::Drive(Lock& lock, absl::FunctionRef<bool()> condition,
                    absl::Time limit) {
  driving_ = true;
  for (;;) {
    ReadReplies();
    if (condition() || !error_.ok()) break;
    const absl::Duration left = limit - cluster::MonotonicNow();
    if (left <= absl::ZeroDuration()) break;
    lock.unlock();
    channel_->Wait(std::min(left, kPeriod));
    lock.lock();
  }
  driving_ = false;
  changed_.notify_all();
}

void Session::RunBackground() {
  Lock lock(mutex_);
  while (error_.ok()) {
    ReleaseUnusedBuffers();
    if (!driving_) {
      Drive(
          lock, [this] { return calls_.empty(); }, absl::InfiniteFuture());
    }
    if (error_.ok()) {
      background_wake_.wait_for(lock, absl::ToChronoNanoseconds(kPeriod));
    }
  }
}

}  // namespace muster::client
