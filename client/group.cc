#include "muster/group.h"

#include <utility>

#include "client/call.h"
#include "client/connect.h"
#include "client/session.h"

namespace muster {
namespace {

using client::Call;
using client::CallSpec;
using Tensors = std::vector<Tensor>;
using Views = absl::Span<const TensorView>;

// Whether the caller will wait for the call straight away.
constexpr bool kAwaited = true;

template <typename Options>
CallSpec SpecOf(v1::Collective collective, const Options& options,
                bool awaited) {
  CallSpec spec{.name = options.name,
                .key = options.key,
                .timeout = options.timeout,
                .awaited = awaited};
  spec.descriptor.set_collective(collective);
  return spec;
}

CallSpec GatherSpec(Views inputs, const GatherOptions& options, bool awaited) {
  CallSpec spec = SpecOf(v1::ALL_GATHER, options, awaited);
  spec.inputs = inputs;
  spec.outputs = options.out.tensors();
  spec.sizes = options.sizes;
  spec.descriptor.set_axis(options.axis);
  spec.descriptor.set_hint(static_cast<v1::Hint>(options.hint));
  spec.descriptor.set_padded(options.padded);
  spec.descriptor.set_strict(options.strict);
  return spec;
}

CallSpec ReduceSpec(Views inputs, const ReduceOptions& options, bool awaited) {
  CallSpec spec = SpecOf(v1::ALL_REDUCE, options, awaited);
  spec.inputs = inputs;
  spec.outputs = options.out.tensors();
  spec.descriptor.set_op(static_cast<v1::ReduceOp>(options.op));
  spec.descriptor.set_hint(static_cast<v1::Hint>(options.hint));
  return spec;
}

Tensor ReadTensor(const Call& call) { return call.outputs.views().front(); }

Tensors ReadTensors(const Call& call) {
  return {call.outputs.views().begin(), call.outputs.views().end()};
}

bool ReadVerdict(const Call& call) { return call.verdict; }

}  // namespace

absl::StatusOr<Group> Group::Connect(const ConnectOptions& options) {
  absl::StatusOr<std::shared_ptr<client::Session>> session =
      client::Connect(options);
  if (!session.ok()) return session.status();
  return Group(*std::move(session));
}

Group::Group(std::shared_ptr<client::Session> session)
    : session_(std::move(session)) {}

Group& Group::operator=(Group&& other) noexcept {
  const Group old(std::exchange(session_, std::move(other.session_)));
  return *this;
}

int Group::rank() const { return session_->place().rank; }
int Group::size() const { return session_->place().size; }
int64_t Group::epoch() const { return session_->place().epoch; }
int64_t Group::committed() const { return session_->place().committed; }
std::string Group::device() const { return session_->device(); }

AnyFuture Group::Start(CallSpec spec) {
  return {session_, session_->Start(std::move(spec))};
}

absl::StatusOr<Tensor> Group::AllGather(const TensorView& input,
                                        const GatherOptions& options) {
  return Future<Tensor>(Start(GatherSpec({&input, 1}, options, kAwaited)),
                        ReadTensor)
      .Get();
}

absl::StatusOr<Tensors> Group::AllGather(Views inputs,
                                         const GatherOptions& options) {
  return Future<Tensors>(Start(GatherSpec(inputs, options, kAwaited)),
                         ReadTensors)
      .Get();
}

Future<Tensor> Group::AllGatherAsync(const TensorView& input,
                                     const GatherOptions& options) {
  return {Start(GatherSpec({&input, 1}, options, !kAwaited)), ReadTensor};
}

Future<Tensors> Group::AllGatherAsync(Views inputs,
                                      const GatherOptions& options) {
  return {Start(GatherSpec(inputs, options, !kAwaited)), ReadTensors};
}

absl::StatusOr<Tensor> Group::AllReduce(const TensorView& input,
                                        const ReduceOptions& options) {
  return Future<Tensor>(Start(ReduceSpec({&input, 1}, options, kAwaited)),
                        ReadTensor)
      .Get();
}

absl::StatusOr<Tensors> Group::AllReduce(Views inputs,
                                         const ReduceOptions& options) {
  return Future<Tensors>(Start(ReduceSpec(inputs, options, kAwaited)),
                         ReadTensors)
      .Get();
}

Future<Tensor> Group::AllReduceAsync(const TensorView& input,
                                     const ReduceOptions& options) {
  return {Start(ReduceSpec({&input, 1}, options, !kAwaited)), ReadTensor};
}

Future<Tensors> Group::AllReduceAsync(Views inputs,
                                      const ReduceOptions& options) {
  return {Start(ReduceSpec(inputs, options, !kAwaited)), ReadTensors};
}

absl::Status Group::Barrier(const CallOptions& options) {
  return Start(SpecOf(v1::BARRIER, options, kAwaited)).Wait();
}

AnyFuture Group::BarrierAsync(const CallOptions& options) {
  return Start(SpecOf(v1::BARRIER, options, !kAwaited));
}

absl::Status Group::Refuse(const absl::Status& reason,
                           const CallOptions& options) {
  CallSpec spec = SpecOf(v1::COLLECTIVE_UNSPECIFIED, options, kAwaited);
  spec.refusal =
      reason.ok() ? absl::InvalidArgumentError("it gave no reason") : reason;
  return Start(std::move(spec)).Wait();
}

absl::StatusOr<bool> Group::Commit(bool ok, const CallOptions& options) {
  CallSpec spec = SpecOf(v1::COMMIT, options, kAwaited);
  spec.descriptor.set_vote(ok);
  return Future<bool>(Start(std::move(spec)), ReadVerdict).Get();
}

absl::StatusOr<Tensor> Group::Empty(Shape shape, DType dtype) {
  return session_->Empty(shape, dtype);
}

absl::StatusOr<int64_t> Group::Reform(const ReformOptions& options) {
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

void Group::Abort(absl::string_view reason) { session_->Abort(reason); }

void Group::Close() {
  if (session_ != nullptr) session_->Close();
}

}  // namespace muster
