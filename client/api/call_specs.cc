#include "client/api/call_specs.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/ops/axis_sum.h"
#include "client/ops/sparse_sum.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"
#include "collectives/tensor/shape.h"

namespace muster::client {
namespace {

using collectives::Collective;
using internal::CallForm;
using internal::Leaves;

template <typename Options>
CallSpec SpecOfLeaves(const Leaves& leaves, const CallForm& form,
                      const Options& options) {
  CallSpec spec = SpecOf(form, options);
  spec.inputs = leaves.dense;
  if (leaves.details != nullptr)
    spec.descriptor.MergeFrom(leaves.details->fields);
  spec.descriptor.set_root(form.root.rank);
  if (!leaves.structure.empty())
    spec.descriptor.set_structure(leaves.structure);
  if (!leaves.sparse.empty()) {
    spec.refusal = absl::UnimplementedError(
        "sparse input can only be summed or averaged, by all_reduce and "
        "without an axis");
  }
  return spec;
}

void Adapt(absl::StatusOr<std::unique_ptr<Adapter>> adapter, CallSpec& spec) {
  spec.refusal = adapter.status();
  if (adapter.ok()) spec.adapter = *std::move(adapter);
}

}  // namespace

CallSpec SpecOf(const Group& /*group*/, const Leaves& leaves,
                const CallForm& form, const CallOptions& options) {
  CallSpec spec = SpecOfLeaves(leaves, form, options);
  // An integer does not have the bits of the float that equals it.
  spec.descriptor.clear_flexible();
  if (leaves.paths == std::vector<std::string>{"x"}) return spec;
  for (const std::string& path : leaves.paths) spec.descriptor.add_paths(path);
  return spec;
}

CallSpec SpecOf(const Group& group, const Leaves& leaves, const CallForm& form,
                const GatherOptions& options) {
  CallSpec spec = SpecOfLeaves(leaves, form, options);
  if (form.kind == Collective::kGather && form.root.rank != group.rank())
    spec.outputs = {};
  spec.descriptor.set_axis(options.axis);
  spec.descriptor.set_padded(options.padded);
  spec.descriptor.set_strict(options.strict);
  spec.descriptor.set_stack(options.stack);
  return spec;
}

CallSpec SpecOf(const Group& group, const Leaves& leaves, const CallForm& form,
                const ReduceOptions& options) {
  CallSpec spec = SpecOfLeaves(leaves, form, options);
  if (form.kind == Collective::kReduce && form.root.rank != group.rank())
    spec.outputs = {};
  if (leaves.sparse.empty() && options.axis) {
    Adapt(AdaptAxis(leaves.dense, spec.outputs, options.op, *options.axis,
                    spec.descriptor),
          spec);
    spec.descriptor.set_op(v1::SUM);
    // What travels is totals, of a range and a dtype that the caller never saw.
    spec.descriptor.clear_compression();
  } else if (!leaves.sparse.empty() && !options.axis &&
             form.kind == Collective::kAllReduce) {
    Adapt(AdaptSparse(leaves, options.op, group.size()), spec);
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
  return spec;
}

CallSpec SpecOf(const Group& group, const Leaves& leaves, const CallForm& form,
                const BroadcastOptions& options) {
  CallSpec spec = SpecOfLeaves(leaves, form, options);
  spec.descriptor.set_shape_only(form.root.rank != group.rank());
  return spec;
}

CallSpec SpecOf(const Group& group, const Leaves& leaves, const CallForm& form,
                const ScatterOptions& options) {
  CallSpec spec = SpecOfLeaves(leaves, form, options);
  spec.descriptor.set_shape_only(form.kind == Collective::kScatter &&
                                 form.root.rank != group.rank());
  spec.descriptor.set_axis(options.axis);
  spec.descriptor.mutable_splits()->Add(options.splits.begin(),
                                        options.splits.end());
  spec.descriptor.mutable_receive_splits()->Add(options.receive_splits.begin(),
                                                options.receive_splits.end());
  return spec;
}

CallSpec SpecOf(const Group& /*group*/, const Leaves& leaves,
                const CallForm& form, const SendOptions& options) {
  return SpecOfLeaves(leaves, form, options);
}

CallSpec SpecOf(const Group& /*group*/, const Leaves& leaves,
                const CallForm& form, const RecvOptions& options) {
  CallSpec spec = SpecOfLeaves(leaves, form, options);
  spec.descriptor.set_shape_only(true);
  spec.source = options.source;
  return spec;
}

CallSpec SpecOf(const Group& /*group*/, const Leaves& leaves,
                const CallForm& form, const ScanOptions& options) {
  CallSpec spec = SpecOfLeaves(leaves, form, options);
  spec.descriptor.set_exclusive(options.exclusive);
  return spec;
}

absl::Status NoSuchMember(absl::string_view name) {
  return absl::InvalidArgumentError(absl::StrCat(
      "the group has no member named \"",
      collectives::Printable(name, collectives::kMaxNameBytes), "\""));
}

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
  AddSpec(first.dtype(), joined, *descriptor.mutable_inputs());
  return absl::OkStatus();
}

}  // namespace muster::client
