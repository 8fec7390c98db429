#include "server/session/session.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <string>

#include "absl/strings/str_cat.h"
#include "cluster/spec/device.h"
#include "cluster/spec/release.h"
#include "collectives/base/limits.h"
#include "collectives/base/status_macros.h"
#include "collectives/folding/fold_area.h"
#include "server/codec/call_codec.h"
#include "server/loop/log.h"

namespace muster::server {
namespace {

using collectives::Bytes;

constexpr int64_t kMostDataBytes = int64_t{16} << 20;
constexpr int64_t kMostUnreadBytes = int64_t{1} << 30;
// Only pulses show that a replica has frozen while its delegate has a call. A
// watcher gets them often, so that a short timeout names it too.
constexpr absl::Duration kWatcherInterval = absl::Milliseconds(200);
constexpr absl::Duration kFrozenAfter = absl::Milliseconds(600);

absl::StatusOr<absl::Duration> DecodeTimeout(double seconds) {
  if (std::isnan(seconds) || seconds < 0) {
    return absl::InvalidArgumentError(
        "the timeout is negative or not a number");
  }
  return seconds == 0 ? collectives::kDefaultTimeout : absl::Seconds(seconds);
}

AttachRequest RequestOf(const v1::Attach& attach, absl::Duration timeout) {
  const v1::Attach::Launch& launch = attach.launch();
  return {.device = attach.device(),
          .host = attach.host(),
          .pid = attach.pid(),
          .timeout = timeout,
          .label = attach.label(),
          .job = attach.job(),
          .name = attach.name(),
          .terms = {attach.size(), attach.min_size(),
                    attach.has_rank() ? std::optional(attach.rank())
                                      : std::nullopt},
          .launch = {launch.id(), launch.size(), launch.rank(),
                     launch.on_one_host(), launch.one_replica_each()}};
}

// Whether the call has an input, and that has no bytes.
bool IsEmpty(const collectives::Descriptor& descriptor) {
  return !descriptor.shape_only && Validate(descriptor).ok() &&
         InputBytesOf(descriptor) == 0;
}

}  // namespace

Session::Session(EventLoop& loop, Node& node, collectives::Gpus* gpus,
                 std::shared_ptr<Staging> staging,
                 const std::atomic<uint32_t>* abandoned)
    : loop_(loop),
      node_(node),
      gpus_(gpus),
      transfer_(loop, *this, std::move(staging)),
      abandoned_(abandoned),
      ticked_(loop.now()) {}

void Session::Handle(const v1::Request& request, Bytes data) {
  if (ended()) return;
  silence_ = absl::ZeroDuration();
  const bool waits_its_turn = (state_ == State::kAttaching ||
                               state_ == State::kRefused || !held_.empty()) &&
                              !request.has_pulse() && !request.has_leave() &&
                              !request.has_stack_answer();
  if (data.size() > kMostDataBytes) {
    Dismiss(absl::ResourceExhaustedError(
        "A request may hold 16 MiB of data. Leave a larger input out of its "
        "Call, and answer the Pulls."));
  } else if (!waits_its_turn) {
    Dismiss(Dispatch(request, std::move(data)));
  } else if (held_bytes_ +=
             static_cast<int64_t>(request.SpaceUsedLong()) + data.size();
             held_bytes_ > collectives::kMaxBytesInFlight) {
    Dismiss(absl::ResourceExhaustedError(
        "Too many requests came before the Attach was answered."));
  } else {
    held_.emplace_back(request, std::move(data));
  }
}

absl::Status Session::Dispatch(const v1::Request& request, Bytes data) {
  if ((state_ == State::kNew) != request.has_attach()) {
    return absl::InvalidArgumentError(
        "A session's first request must be an Attach, and no other may be.");
  }
  switch (request.kind_case()) {
    case v1::Request::kAttach:
      return Attach(request.attach());
    case v1::Request::kCall:
      return Submit(request.call(), std::move(data));
    case v1::Request::kInput:
      return transfer_.OnInput(std::move(data));
    case v1::Request::kTaken:
      return transfer_.OnTaken();
    case v1::Request::kReform:
      return Reform(request.reform());
    case v1::Request::kCancel:
      if (const auto call = calls_.find(request.cancel().call());
          call != calls_.end()) {
        request.cancel().overdue()
            ? call->second->SetOverdue()
            : job().Cancel(*device_, *call->second, loop_.now());
      }
      break;
    case v1::Request::kAbort:
      Abort(request.abort());
      break;
    case v1::Request::kProgress:
      OnProgress(request.progress());
      break;
    case v1::Request::kWatch:
      Watch(request.watch());
      break;
    case v1::Request::kHeard:
      OnHeard(request.heard());
      break;
    case v1::Request::kStackAnswer:
      OnStackAnswer(request.stack_answer());
      break;
    case v1::Request::kOpenGroup:
      return Open(request.open_group());
    case v1::Request::kCloseGroup:
      watchers_.erase(request.close_group().group());
      job().Close(
          *device_, request.close_group().group(),
          request.close_group().failed() ? "failed" : collectives::kLeft,
          loop_.now());
      break;
    case v1::Request::kCountJoiners: {
      v1::Reply reply;
      reply.mutable_joiners()->set_count(
          job().membership().join_status().joiners);
      transfer_.Send(reply);
      break;
    }
    case v1::Request::kUnshare:
      buffers_.erase(request.unshare().buffer());
      if (gpu_ != nullptr) gpu_->Unshare(request.unshare().buffer());
      break;
    case v1::Request::kShareEvent:
    case v1::Request::kAllocate:
    case v1::Request::kDestination:
      if (gpu_ == nullptr) {
        return absl::InvalidArgumentError(
            "Only a replica on a GPU of this host can share GPU memory.");
      }
      gpu_->Handle(request);
      break;
    case v1::Request::kAreaMapped:
      if (folding_ != nullptr) folding_->OnMapped(request.area_mapped());
      break;
    case v1::Request::kFolding:
      if (folding_ != nullptr) folding_->OnFolding(request.folding());
      break;
    case v1::Request::kLeave:
      End(absl::OkStatus(), "left");
      break;
    case v1::Request::kPulse:
      break;
    case v1::Request::KIND_NOT_SET:
      return absl::InvalidArgumentError(
          "The request is empty, or of a kind that this daemon does not know.");
  }
  return absl::OkStatus();
}

absl::Status Session::Attach(const v1::Attach& attach) {
  MUSTER_ASSIGN_OR_RETURN(const absl::Duration timeout,
                          DecodeTimeout(attach.timeout_seconds()));
  if (attach.pulses()) SendPulse();
  answers_stack_queries_ = attach.stacks();
  const std::optional<int> socket = local_socket();
  if (socket && attach.fold_version() == collectives::FoldArea::kVersion)
    folding_ = std::make_shared<FoldingClient>(loop_, transfer_, *socket);
  const auto [device, transient] =
      node_.Attach(RequestOf(attach, timeout), *this, loop_.now());
  if (device.ok()) {
    device_ = *device;
    state_ = State::kAttaching;
    const std::optional<int> gpu = node_.self().devices.GpuAt(*device);
    if (gpu && abandoned_ != nullptr)
      gpu_ = std::make_unique<GpuShares>(gpus_->at(*gpu), local_pid(),
                                         transfer_, *abandoned_);
  } else {
    Refuse(device.status(), transient);
    End(device.status(), "left");
  }
  return absl::OkStatus();
}

absl::Status Session::CheckUnused(uint64_t id) {
  Settle();
  if (!calls_.contains(id)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("Call id ", id, " is in use by an unfinished call."));
}

absl::Status Session::Submit(const v1::Call& call, Bytes data) {
  MUSTER_RETURN_IF_ERROR(CheckUnused(call.id()));
  collectives::Submission submission{.descriptor = Decode(call.call()),
                                     .group = call.group(),
                                     .asynchronous = call.asynchronous()};
  collectives::Descriptor& descriptor = submission.descriptor;
  MUSTER_RETURN_IF_ERROR(ResolveSite(call.site_id(), descriptor.site));
  if (call.has_key()) submission.key = call.key();
  if (descriptor.collective == collectives::Collective::kSubgroup) {
    descriptor.collective = collectives::Collective::kUnspecified;
  }
  if (data.size() > 0 || IsEmpty(descriptor)) submission.input = data.Flatten();
  const absl::StatusOr<absl::Duration> timeout =
      DecodeTimeout(call.timeout_seconds());
  descriptor.refusal.Update(timeout.status());
  submission.timeout = timeout.value_or(collectives::kDefaultTimeout);

  const auto made = MakeBuffers(call, submission);
  descriptor.refusal.Update(made.status());
  std::shared_ptr<ClientBuffers>& buffers = calls_[call.id()];
  buffers =
      made.ok() ? *made : std::make_shared<HostBuffers>(OriginOf(call.id()));
  if (call.call().outputs_as_inputs() && !descriptor.outputs.empty())
    buffers->LeaveOutputsUnlisted();
  if (call.asynchronous()) buffers->SetAsynchronous();
  submission.buffers = buffers;
  job().Submit(*device_, std::move(submission), loop_.now());
  return absl::OkStatus();
}

absl::Status Session::ResolveSite(uint32_t id, collectives::Site& site) {
  if (id == 0) return absl::OkStatus();
  if (id > collectives::kMaxSiteIds) {
    return absl::InvalidArgumentError(absl::StrCat(
        "A Call's site_id may be at most ", collectives::kMaxSiteIds, "."));
  }
  if (id >= sites_.size()) sites_.resize(id + 1);
  if (site.known()) sites_[id] = site;
  site = sites_[id];
  return absl::OkStatus();
}

ClientBuffers::Origin Session::OriginOf(uint64_t id) {
  return {id, transfer_, [this, id] { ended_calls_.push_back(id); }};
}

absl::StatusOr<std::shared_ptr<ClientBuffers>> Session::MakeBuffers(
    const v1::Call& call, const collectives::Submission& submission) {
  const collectives::Descriptor& descriptor = submission.descriptor;
  HostBuffers::Place input;
  HostBuffers::Place output;
  absl::Status status;
  if (descriptor.check_only)
    return std::make_shared<HostBuffers>(OriginOf(call.id()));
  if (descriptor.on_gpu || call.has_input_place() || call.has_output_place())
    status = Validate(descriptor);
  if (status.ok() && call.has_input_place())
    status = Locate(call.input_place(), descriptor.inputs, input);
  if (status.ok() && call.has_output_place())
    status = Locate(call.output_place(), descriptor.outputs, output);
  if (!status.ok()) return status;
  if (!descriptor.on_gpu) {
    return std::make_shared<HostBuffers>(OriginOf(call.id()), submission.input,
                                         std::move(input), std::move(output),
                                         folding_);
  }
  if (gpu_ == nullptr || descriptor.can_densify ||
      (submission.input && submission.input->size() > 0)) {
    return absl::InvalidArgumentError(
        "on_gpu is for a replica on a GPU of this host, and goes with neither "
        "data nor can_densify");
  }
  return gpu_->MakeBuffers(OriginOf(call.id()), call, descriptor);
}

absl::Status Session::Open(const v1::OpenGroup& open) {
  const uint64_t id = open.id();
  const absl::StatusOr<absl::Duration> timeout =
      DecodeTimeout(open.timeout_seconds());
  MUSTER_RETURN_IF_ERROR(CheckUnused(id));
  SubgroupRequest request{
      .spec = {.parent = open.group(),
               .ranks = {open.ranks().begin(), open.ranks().end()},
               .name = open.name(),
               .refusal = timeout.ok() ? absl::OkStatus()
                                       : absl::InvalidArgumentError(
                                             "the timeout must be positive"),
               .label = open.label(),
               .site = collectives::Site(open.site()),
               .keeps_order = open.keep_order()},
      .timeout = timeout.value_or(collectives::kDefaultTimeout)};
  if (open.has_group_key()) {
    request.spec.parent = 0;
    request.join_request = {open.group_key(), open.group_size()};
  }
  request.buffers = calls_[id] = std::make_shared<HostBuffers>(OriginOf(id));
  request.on_opened = [this, id](const collectives::Opening& opening) {
    v1::Reply reply;
    v1::GroupOpened& opened = *reply.mutable_group_opened();
    opened.set_call(id);
    opened.set_group(opening.key);
    opened.set_rank(opening.rank);
    opened.mutable_ranks()->Add(opening.ranks.begin(), opening.ranks.end());
    opened.set_inline_bytes(opening.inline_bytes);
    transfer_.Send(reply);
  };
  job().Open(*device_, std::move(request), loop_.now());
  return absl::OkStatus();
}

void Session::Abort(const v1::Abort& abort) {
  if (!abort.leaves())
    return job().Abort(*device_, abort.group(), abort.reason(), loop_.now());
  if (const auto member = job().FindMember(*device_, abort.group()))
    member->group.AnnounceLeaving(member->rank, loop_.now());
}

void Session::OnProgress(const v1::Progress& progress) {
  using enum collectives::Progress;
  const auto call = calls_.find(progress.call());
  if (call == calls_.end()) return;
  call->second->Advance(progress.finished() ? kFinished : kLaunched);
  if (!progress.finished()) return;
  if (const auto member = job().FindMember(*device_, progress.group()))
    member->group.OnFinished(member->rank, *call->second, loop_.now());
}

void Session::Watch(const v1::Watch& watch) {
  const auto watcher = std::make_shared<ClientWatcher>(
      watch.id(), transfer_,
      [this] { return next_pulse_ && silence_ > kFrozenAfter; });
  const auto member = job().FindMember(*device_, watch.group());
  if (!member) {
    return watcher->OnBroken(
        absl::UnavailableError("The group has ended for this replica."),
        /*left=*/true);
  }
  watchers_[watch.group()] = watcher;
  member->group.Watch(member->rank, watcher);
  if (next_pulse_) next_pulse_ = loop_.now();
}

void Session::OnHeard(const v1::Heard& heard) {
  const auto found = watchers_.find(heard.group());
  const auto watcher =
      found == watchers_.end() ? nullptr : found->second.lock();
  if (watcher == nullptr || watcher->id() != heard.watch()) return;
  if (const auto member = job().FindMember(*device_, heard.group()))
    member->group.OnHeard(member->rank);
}

bool Session::AskForStack() {
  if (!answers_stack_queries_ || ended()) return false;
  v1::Reply reply;
  reply.mutable_stack_query();
  transfer_.Send(reply);
  return true;
}

void Session::OnStackAnswer(const v1::StackAnswer& answer) {
  for (const auto& [id, buffers] : calls_) buffers->SetAwaited(false);
  for (const uint64_t id : answer.awaited_calls()) {
    if (const auto call = calls_.find(id); call != calls_.end())
      call->second->SetAwaited(true);
  }
  node_.OnStack(*device_, Decode(answer.stack()), loop_.now());
}

absl::Status Session::Locate(const v1::Place& place,
                             const collectives::Specs& specs,
                             HostBuffers::Place& found) const {
  const auto buffer = buffers_.find(place.buffer());
  const int64_t size = collectives::BytesOf(specs);
  if (buffer == buffers_.end() || specs.empty() || place.offset() < 0 ||
      place.offset() > buffer->second->size() - size) {
    return absl::InvalidArgumentError(
        "a tensor's place is not within a buffer that the replica has shared");
  }
  found = {buffer->second, place.offset(), size};
  return absl::OkStatus();
}

absl::Status Session::Reform(const v1::Reform& reform) {
  MUSTER_ASSIGN_OR_RETURN(const absl::Duration timeout,
                          DecodeTimeout(reform.timeout_seconds()));
  if (reform.min_size() < 0) {
    return absl::InvalidArgumentError("A Reform came with a negative size.");
  }
  ReformRequest request = {reform.min_size(), timeout};
  const auto& view = job().membership().view();
  for (const int rank :
       std::set<int>(reform.exclude().begin(), reform.exclude().end())) {
    if (rank >= 0 && rank < std::ssize(view->members))
      request.excluded.push_back(rank);
  }
  if (state_ == State::kReforming)
    OnJoined(absl::CancelledError("A later Reform took its place."));
  state_ = State::kReforming;
  if (reform.repeats()) {
    job().RepeatReform(*device_, request, loop_.now());
  } else {
    job().Reform(*device_, request, loop_.now());
  }
  return absl::OkStatus();
}

void Session::Share(uint64_t id, proto::UniqueFd fd) {
  absl::StatusOr<std::shared_ptr<SharedBuffer>> buffer =
      buffers_.size() < kMaxSharedBuffers
          ? SharedBuffer::Map(std::move(fd))
          : absl::ResourceExhaustedError(
                absl::StrCat("A replica may share at most ", kMaxSharedBuffers,
                             " buffers."));
  v1::Reply reply;
  reply.mutable_shared()->set_buffer(id);
  if (buffer.ok()) {
    buffers_[id] = *std::move(buffer);
  } else {
    Encode(buffer.status(), *reply.mutable_shared()->mutable_error());
  }
  transfer_.Send(reply);
}

void Session::Refuse(const absl::Status& error, bool transient) {
  state_ = state_ == State::kReforming ? State::kJoined : State::kRefused;
  if (state_ == State::kRefused) end_status_ = error;
  v1::Reply reply;
  Encode(error, *reply.mutable_joined()->mutable_error());
  reply.mutable_joined()->set_transient(transient);
  transfer_.Send(reply);
}

void Session::OnJoined(const absl::StatusOr<JoinResult>& result) {
  if (!result.ok()) return Refuse(result.status(), /*transient=*/false);
  state_ = State::kJoined;
  v1::Reply reply;
  v1::Joined& joined = *reply.mutable_joined();
  joined.set_release(std::string(cluster::Release()));
  const cluster::View& view = *result->view;
  joined.set_rank(result->rank);
  joined.set_size(static_cast<int>(view.members.size()));
  joined.set_epoch(view.epoch);
  joined.set_group_key(view.group_key);
  const std::optional<int> gpu = node_.self().devices.GpuAt(*device_);
  joined.set_device(
      cluster::FullDeviceName(node_.self().task(), *device_, gpu));
  if (gpu) joined.set_gpu_bus_id(gpus_->at(*gpu).bus_id);
  joined.set_committed(view.committed);
  joined.set_task(node_.self().task().ToString());
  joined.set_inline_bytes(result->inline_bytes);
  joined.set_job(view.job);
  for (int rank = 0; rank < joined.size(); ++rank) {
    joined.add_members(NameOf(view.members[rank], node_.self().spec));
    if (view.members[rank].worker == node_.self().index) {
      joined.add_local_ranks(rank);
    }
  }
  transfer_.Send(reply);
}

void Session::OnWaiting(absl::string_view message) {
  v1::Reply reply;
  reply.mutable_waiting()->set_text(std::string(message));
  transfer_.Send(reply);
}

bool Session::Poll() {
  if (state_ == State::kEnding) HangUpOnceSettled();
  if (ended()) return false;
  bool progressed = false;
  if (gpu_ != nullptr) {
    for (const auto& [group, error] : gpu_->TakeFaults())
      job().Abort(*device_, group, error.message(), loop_.now());
  }
  while ((state_ == State::kJoined || state_ == State::kReforming) &&
         !held_.empty()) {
    auto [request, data] = std::move(held_.front());
    held_.pop_front();
    Dismiss(Dispatch(request, std::move(data)));
    progressed = true;
  }
  Settle();
  if (state_ == State::kRefused) {
    End(end_status_, "left");
  } else if (requests_ended_ && transfer_.awaits_input()) {
    End(absl::InvalidArgumentError("The stream closed with a Pull unanswered."),
        "left");
  } else if (requests_ended_ &&
             (state_ == State::kNew || state_ == State::kJoined) &&
             calls_.empty()) {
    End(absl::OkStatus(), "left");
  } else if (transfer_.backlog() > kMostUnreadBytes) {
    Dismiss(absl::ResourceExhaustedError("1 GiB of replies has gone unread."));
  }
  return progressed;
}

void Session::Settle() {
  std::erase_if(ended_calls_, [this](uint64_t id) {
    return calls_.at(id)->Settle(loop_.now(), /*hurry=*/ended()) &&
           calls_.erase(id) > 0;
  });
}

void Session::Tick() {
  // A client that asked for pulses gives up a daemon that is silent for this
  // long. One that is still there was stopped with it, as by Ctrl-Z.
  const absl::Duration gap = loop_.now() - std::exchange(ticked_, loop_.now());
  if (gap > node_.self().spec.heartbeat_timeout && next_pulse_ && device_ &&
      !ended()) {
    job().ExtendTimeouts(*device_, gap);
  }
  silence_ += kTick;
  if (!ended() && next_pulse_ && loop_.now() >= *next_pulse_) SendPulse();
}

bool Session::IsSilent() const {
  return next_pulse_ && silence_ > node_.self().spec.heartbeat_timeout;
}

void Session::SendPulse() {
  const cluster::ClusterSpec& spec = node_.self().spec;
  const absl::Duration interval = cluster::HeartbeatInterval(spec);
  next_pulse_ =
      loop_.now() +
      (watchers_.empty() ? interval : std::min(interval, kWatcherInterval));
  v1::Reply reply;
  reply.mutable_pulse()->set_timeout_seconds(
      absl::ToDoubleSeconds(spec.heartbeat_timeout));
  transfer_.Send(reply);
}

void Session::Dismiss(const absl::Status& status) {
  if (status.ok() || ended()) return;
  LogError(absl::StrCat("Dismissed a client: ", status.message()));
  End(status, "broke the protocol and was dismissed");
}

absl::Status Session::MalformedRequest() {
  return absl::InvalidArgumentError(
      "A request is malformed, or longer than 8 MiB without its data.");
}

void Session::End(const absl::Status& status, absl::string_view how) {
  if (ended()) return;
  state_ = State::kEnding;
  if (device_) node_.Detach(*device_, how, loop_.now());
  end_status_ = status;
  HangUpOnceSettled();
}

void Session::HangUpOnceSettled() {
  Settle();
  if (!ended_calls_.empty()) return;
  calls_.clear();
  gpu_.reset();
  folding_.reset();
  state_ = State::kGone;
  Hangup(end_status_);
}

}  // namespace muster::server
