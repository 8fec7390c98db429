// Turns the arguments of a Group's collectives into calls. A bad argument never
// returns early: it becomes the call's refusal, so that all replicas hear of
// it.

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/axis_sum.h"
#include "client/call.h"
#include "client/session.h"
#include "client/sparse_sum.h"
#include "collectives/shape.h"
#include "muster/group.h"

namespace muster {
namespace {

using client::CallSpec;
using internal::Leaves;

template <typename Options>
CallSpec SpecOf(v1::Collective collective, const Options& options,
                bool awaited) {
  CallSpec spec{
      .name = options.name, .timeout = options.timeout, .awaited = awaited};
  spec.descriptor.set_collective(collective);
  if constexpr (requires { options.key; }) spec.key = options.key;
  if constexpr (requires { options.out; }) spec.outputs = options.out.tensors();
  if constexpr (requires { options.sizes; }) spec.sizes = options.sizes;
  if constexpr (requires { options.tag; }) spec.descriptor.set_tag(options.tag);
  if constexpr (requires { options.vote; }) {
    if (options.vote) spec.descriptor.set_vote(true);
  }
  if constexpr (requires { options.hint; }) {
    spec.descriptor.set_hint(static_cast<v1::Hint>(options.hint));
  }
  if constexpr (requires { options.op; }) {
    spec.descriptor.set_op(static_cast<v1::ReduceOp>(options.op));
    if (options.compression) {
      spec.descriptor.set_compression(
          static_cast<v1::DType>(*options.compression));
    }
  }
  return spec;
}

template <typename Verb, typename Options>
CallSpec SpecOf(const Leaves& leaves, Verb verb, const Options& options) {
  CallSpec spec =
      SpecOf(static_cast<v1::Collective>(verb.kind), options, verb.waits);
  spec.inputs = leaves.dense;
  if (leaves.details != nullptr)
    spec.descriptor.MergeFrom(leaves.details->fields);
  spec.descriptor.set_root(verb.root);
  if (!leaves.structure.empty())
    spec.descriptor.set_structure(leaves.structure);
  if (!leaves.sparse.empty()) {
    spec.refusal = absl::UnimplementedError(
        "sparse input can only be summed or averaged, by all_reduce and "
        "without an axis");
  }
  return spec;
}

void Adapt(absl::StatusOr<std::unique_ptr<client::Adapter>> adapter,
           CallSpec& spec) {
  spec.refusal = adapter.status();
  if (adapter.ok()) spec.adapter = *std::move(adapter);
}

// Describes the parts as the one tensor that they would make if joined.
absl::Status DescribeParts(absl::Span<const TensorView> parts, int size,
                           v1::Descriptor& descriptor) {
  if (std::cmp_not_equal(parts.size(), size)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there are ", parts.size(), " parts for a group of ", size));
  }
  const TensorView& first = parts.front();
  int64_t length = 0;
  for (const TensorView& part : parts) {
    if (!part.status().ok()) return part.status();
    if (part.shape().empty()) {
      return absl::InvalidArgumentError(
          "a part is a scalar; reshape it to [1]");
    }
    if (part.dtype() != first.dtype() ||
        !std::equal(part.shape().begin() + 1, part.shape().end(),
                    first.shape().begin() + 1, first.shape().end())) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the parts ", collectives::ToString(first.dtype(), first.shape()),
          " and ", collectives::ToString(part.dtype(), part.shape()),
          " differ in more than their first dimension"));
    }
    descriptor.add_splits(part.shape()[0]);
    length += part.shape()[0];
  }
  Shape joined = first.shape();
  joined[0] = length;
  client::AddSpec(first.dtype(), joined, *descriptor.mutable_inputs());
  return absl::OkStatus();
}

}  // namespace

AnyFuture Group::Start(CallSpec spec) {
  spec.subgroup = subgroup_;
  return {session_, session_->Start(std::move(spec))};
}

AnyFuture Group::Start(const Leaves& leaves, Verb verb,
                       const GatherOptions& options) {
  CallSpec spec = SpecOf(leaves, verb, options);
  if (verb.kind == Kind::kGather && verb.root != rank()) spec.outputs = {};
  spec.descriptor.set_axis(options.axis);
  spec.descriptor.set_padded(options.padded);
  spec.descriptor.set_strict(options.strict);
  return Start(std::move(spec));
}

AnyFuture Group::Start(const Leaves& leaves, Verb verb,
                       const ReduceOptions& options) {
  CallSpec spec = SpecOf(leaves, verb, options);
  if (verb.kind == Kind::kReduce && verb.root != rank()) spec.outputs = {};
  if (leaves.sparse.empty() && options.axis) {
    Adapt(client::AdaptAxis(leaves.dense, spec.outputs, options.op,
                            *options.axis, spec.descriptor),
          spec);
    spec.descriptor.set_op(v1::SUM);
    // What travels is totals, of a range and a dtype that the caller never saw.
    spec.descriptor.clear_compression();
  } else if (!leaves.sparse.empty() && !options.axis &&
             verb.kind == Kind::kAllReduce) {
    Adapt(client::AdaptSparse(leaves, options.op, size()), spec);
    if (!spec.outputs.empty()) {
      spec.refusal = absl::InvalidArgumentError(
          "a call with sparse input takes no outputs");
    }
    for (const IndexedSlices& slices : leaves.sparse) {
      if (spec.refusal.ok())
        spec.descriptor.add_dense_rows(slices.dense_shape[0]);
    }
    // The dense form is made on the host.
    const auto on_host = [](const TensorView& input) { return !input.gpu(); };
    spec.descriptor.set_can_densify(spec.adapter != nullptr &&
                                    std::all_of(spec.adapter->inputs().begin(),
                                                spec.adapter->inputs().end(),
                                                on_host));
  }
  return Start(std::move(spec));
}

AnyFuture Group::Start(const Leaves& leaves, Verb verb,
                       const BroadcastOptions& options) {
  CallSpec spec = SpecOf(leaves, verb, options);
  spec.descriptor.set_shape_only(verb.root != rank());
  return Start(std::move(spec));
}

AnyFuture Group::Start(const Leaves& leaves, Verb verb,
                       const ScatterOptions& options) {
  CallSpec spec = SpecOf(leaves, verb, options);
  spec.descriptor.set_shape_only(verb.kind == Kind::kScatter &&
                                 verb.root != rank());
  spec.descriptor.set_axis(options.axis);
  spec.descriptor.mutable_splits()->Add(options.splits.begin(),
                                        options.splits.end());
  return Start(std::move(spec));
}

AnyFuture Group::Start(const Leaves& leaves, Verb verb,
                       const SendOptions& options) {
  return Start(SpecOf(leaves, verb, options));
}

AnyFuture Group::Start(const Leaves& leaves, Verb verb,
                       const RecvOptions& options) {
  CallSpec spec = SpecOf(leaves, verb, options);
  spec.descriptor.set_shape_only(true);
  spec.source = options.source;
  return Start(std::move(spec));
}

absl::StatusOr<std::vector<Tensor>> Group::AllToAllParts(
    absl::Span<const TensorView> parts, const CallOptions& options) {
  std::vector<int64_t> lengths;
  CallSpec spec = SpecOf(v1::ALL_TO_ALL, options, kWaits);
  spec.inputs = parts;
  spec.sizes = &lengths;
  spec.refusal = DescribeParts(parts, size(), spec.descriptor);
  const absl::StatusOr<Tensor> joined =
      Future<Tensor>(Start(std::move(spec)), {}).Get();
  if (!joined.ok()) return joined.status();
  std::vector<Tensor> received;
  received.reserve(lengths.size());
  int64_t begin = 0;
  for (const int64_t length : lengths) {
    received.push_back(joined->Slice(0, begin, begin + length));
    begin += length;
  }
  return received;
}

absl::Status Group::Barrier(const CallOptions& options) {
  return Start(SpecOf(v1::BARRIER, options, kWaits)).Wait();
}

AnyFuture Group::BarrierAsync(const CallOptions& options) {
  return Start(SpecOf(v1::BARRIER, options, !kWaits));
}

absl::Status Group::Refuse(const absl::Status& reason,
                           const CallOptions& options) {
  CallSpec spec = SpecOf(v1::COLLECTIVE_UNSPECIFIED, options, kWaits);
  spec.refusal =
      reason.ok() ? absl::InvalidArgumentError("it gave no reason") : reason;
  return Start(std::move(spec)).Wait();
}

absl::StatusOr<bool> Group::Commit(bool ok, const CallOptions& options) {
  CallSpec spec = SpecOf(v1::COMMIT, options, kWaits);
  spec.descriptor.set_vote(ok);
  const AnyFuture vote = Start(std::move(spec));
  if (absl::Status status = vote.Wait(); !status.ok()) return status;
  return vote.call_->facts().verdict;
}

}  // namespace muster
