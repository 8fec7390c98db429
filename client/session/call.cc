#include "client/session/call.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/memory/overlaps.h"
#include "client/ops/arithmetic.h"
#include "collectives/agreement/descriptor.h"
#include "collectives/base/limits.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"
#include "proto/shm/local_channel.h"

namespace muster::client {
namespace {

using collectives::Layout;
using collectives::Region;
using Regions = google::protobuf::RepeatedPtrField<v1::Region>;

template <typename View>
void AddSpecs(absl::Span<const View> views,
              google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs) {
  specs.Reserve(static_cast<int>(views.size()));
  for (const View& view : views) AddSpec(view.dtype(), view.shape(), specs);
}

bool AreAlike(absl::Span<const TensorView> inputs,
              absl::Span<const Tensor> outputs) {
  return std::equal(inputs.begin(), inputs.end(), outputs.begin(),
                    outputs.end(),
                    [](const TensorView& input, const Tensor& output) {
                      return input.dtype() == output.dtype() &&
                             input.shape() == output.shape();
                    });
}

Flow FlowOf(const v1::Descriptor& descriptor) {
  if (descriptor.shape_only()) return Flow::kUnread;
  switch (descriptor.collective()) {
    case v1::BROADCAST:
      return Flow::kUnchanged;
    case v1::ALL_REDUCE:
    case v1::REDUCE:
      return Flow::kElementwise;
    default:
      return Flow::kAny;
  }
}

// Whether the call may go on with copies of its inputs, or what it makes of
// them.
bool MayReplaceInputs(const CallSpec& spec) {
  return spec.adapter != nullptr || !spec.descriptor.flexible().empty() ||
         std::any_of(
             spec.inputs.begin(), spec.inputs.end(),
             [](const TensorView& view) { return view.gpu().has_value(); });
}

std::vector<TensorView> DenseAndSparseInputs(const CallSpec& spec) {
  std::vector<TensorView> views(spec.inputs.begin(), spec.inputs.end());
  for (const IndexedSlices& slices : spec.sparse())
    views.insert(views.end(), {slices.values, slices.indices});
  return views;
}

// Those that are `overwritten` are copied, unless they are on a GPU, where the
// GpuCall does that.
absl::Status AddInputs(absl::Span<const TensorView> views,
                       absl::Span<const size_t> overwritten,
                       TensorSpace<TensorView>& inputs) {
  inputs.Reserve(views.size());
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i].gpu() ||
        !std::binary_search(overwritten.begin(), overwritten.end(), i)) {
      inputs.Add(views[i]);
      continue;
    }
    MUSTER_ASSIGN_OR_RETURN(const Tensor copy, Tensor::CopyOf(views[i]));
    inputs.Add(copy);
  }
  return absl::OkStatus();
}

// Makes the inputs what v1::Outcome::inputs says.
absl::Status ConvertInputs(const v1::Outcome& outcome,
                           TensorSpace<TensorView>& inputs) {
  const TensorSpace<TensorView> given = std::exchange(inputs, {});
  if (std::cmp_not_equal(outcome.inputs_size(), given.views().size()))
    return absl::InternalError("the daemon miscounted the inputs");
  for (int i = 0; i < outcome.inputs_size(); ++i) {
    const TensorView& input = given.views()[i];
    const v1::TensorSpec& spec = outcome.inputs(i);
    const Shape shape(spec.shape().begin(), spec.shape().end());
    const auto dtype = static_cast<DType>(spec.dtype());
    if (input.dtype() == dtype && input.shape() == shape) {
      inputs.Add(input);
      continue;
    }
    MUSTER_ASSIGN_OR_RETURN(const Tensor converted,
                            Convert(input, shape, dtype));
    inputs.Add(converted);
  }
  return absl::OkStatus();
}

// What the daemon cannot be left to check, as the request would not reach it.
absl::Status CheckArguments(const CallSpec& spec) {
  if (spec.timeout && *spec.timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("the timeout is not positive");
  }
  if (spec.name.size() > collectives::kMaxNameBytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the name's length in bytes is ", spec.name.size(),
                     ", and the limit is ", collectives::kMaxNameBytes));
  }
  return spec.refusal;
}

}  // namespace

void AddSpec(DType dtype, const Shape& shape,
             google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs) {
  v1::TensorSpec& spec = *specs.Add();
  spec.set_dtype(static_cast<v1::DType>(dtype));
  spec.mutable_shape()->Add(shape.begin(), shape.end());
}

absl::StatusOr<Layout> LayoutOf(const Regions& regions, int64_t limit) {
  Layout layout;
  for (const v1::Region& message : regions) {
    const Region region = {message.offset(), message.run(), message.count(),
                           message.stride()};
    if (!region.FitsIn(limit) || region.size() > limit - layout.size())
      return absl::InternalError("the daemon named bytes outside a tensor");
    layout.Append(region);
  }
  return layout;
}

absl::Status Call::ClaimMemory(const CallSpec& spec, bool behind) {
  MUSTER_ASSIGN_OR_RETURN(
      Overlaps overlaps,
      FindOverlaps(spec.inputs, spec.outputs, FlowOf(spec.descriptor)));
  const collectives::Traits& traits = collectives::TraitsOf(
      static_cast<collectives::Collective>(spec.descriptor.collective()));
  if (!overlaps.unwritten.empty()) {
    // With splits of their own, equal tensors may have different parts.
    if (traits.reduces && !spec.descriptor.splits().empty())
      return CheckOutputs(spec.outputs);
    stand_ins_ = std::make_unique<StandIns>(
        spec.outputs, std::move(overlaps.unwritten), !traits.reduces);
  }
  tensors_.keeps_input = overlaps.keeps_input;
  tensors_.overwritten = std::move(overlaps.overwritten);
  if (!tensors_.overwritten.empty() || MayReplaceInputs(spec))
    originals_ = DenseAndSparseInputs(spec);
  if (!spec.sparse().empty())
    overlaps.reads = Footprint(absl::MakeConstSpan(originals_));
  return claim.Make(std::move(overlaps.reads), std::move(overlaps.writes),
                    order, behind, traits.name);
}

absl::Status Call::Adapt(CallSpec& spec) {
  if (stand_ins_ != nullptr) {
    MUSTER_RETURN_IF_ERROR(stand_ins_->Allocate());
    spec.outputs = stand_ins_->outputs();
  }
  if (spec.adapter == nullptr) return absl::OkStatus();
  adapter_ = std::move(spec.adapter);
  MUSTER_RETURN_IF_ERROR(adapter_->Begin(spec.outputs));
  spec.inputs = adapter_->inputs();
  spec.outputs = {};
  tensors_.overwritten.clear();
  return absl::OkStatus();
}

absl::Status Call::Describe(CallSpec spec, v1::Call& request) {
  v1::Descriptor& descriptor = *request.mutable_call();
  descriptor = std::move(spec.descriptor);
  is_commit_ = descriptor.collective() == v1::COMMIT;
  is_check_ = descriptor.check_only();
  sizes_ = spec.sizes;
  source_ = spec.source;
  if (subgroup != nullptr) request.set_group(subgroup->key);

  if (spec.key) request.set_key(*spec.key);
  if (spec.timeout && *spec.timeout > absl::ZeroDuration()) {
    request.set_timeout_seconds(absl::ToDoubleSeconds(*spec.timeout));
  }
  if (!spec.name.empty()) {
    descriptor.set_name(
        collectives::Printable(spec.name, collectives::kMaxNameBytes));
  }

  MUSTER_RETURN_IF_ERROR(CheckArguments(spec));
  if (!descriptor.shape_only()) {
    MUSTER_RETURN_IF_ERROR(
        AddInputs(spec.inputs, tensors_.overwritten, tensors_.inputs));
  }
  tensors_.outputs.Reserve(spec.outputs.size());
  for (const Tensor& output : spec.outputs) tensors_.outputs.Add(output);
  if (descriptor.inputs().empty()) {
    AddSpecs(spec.inputs, *descriptor.mutable_inputs());
    descriptor.set_outputs_as_inputs(!spec.outputs.empty() &&
                                     AreAlike(spec.inputs, spec.outputs));
  }
  if (!descriptor.outputs_as_inputs())
    AddSpecs(tensors_.outputs.views(), *descriptor.mutable_outputs());

  // With room for the rest of the request.
  if (descriptor.ByteSizeLong() < proto::kMaxRequestBytes - 1024)
    return absl::OkStatus();
  return absl::ResourceExhaustedError(
      "the nest's shapes, keys and strings take more than 8 MiB to describe, "
      "which is the limit");
}

void Call::Refuse(const absl::Status& reason, v1::Call& request) {
  v1::Descriptor& descriptor = *request.mutable_call();
  claim.Release();
  tensors_.inputs = {};
  tensors_.outputs = {};
  descriptor.clear_inputs();
  descriptor.clear_outputs();
  descriptor.clear_outputs_as_inputs();
  descriptor.clear_splits();
  descriptor.clear_receive_splits();
  descriptor.clear_structure();
  descriptor.clear_dense_rows();
  descriptor.clear_paths();
  descriptor.clear_flexible();
  descriptor.clear_note();
  descriptor.clear_constant_paths();
  descriptor.clear_digests();
  descriptor.mutable_refusal()->set_code(static_cast<int>(reason.code()));
  descriptor.mutable_refusal()->set_message(
      collectives::Printable(reason.message(), collectives::kMaxReasonBytes));
}

void Call::ReleaseMemory() {
  route_->Release();
  claim.Release();
  // To free memory on a GPU would wait for that, under the lock.
  std::erase_if(originals_, [](const TensorView& view) { return !view.gpu(); });
  tensors_.inputs = {};
}

absl::Status Call::Adopt(const v1::Outcome& outcome) {
  facts_.verdict = outcome.verdict();
  facts_.voters.assign(outcome.voters().begin(), outcome.voters().end());
  facts_.source = outcome.source();
  if (adapter_ != nullptr && std::count(outcome.densified().begin(),
                                        outcome.densified().end(), true) > 0) {
    MUSTER_RETURN_IF_ERROR(
        adapter_->Densify(outcome.densified(), tensors_.inputs));
  }
  if (!outcome.inputs().empty()) {
    MUSTER_RETURN_IF_ERROR(ConvertInputs(outcome, tensors_.inputs));
  }
  if (!outcome.note().empty()) facts_.note = outcome.note();
  if (sizes_ != nullptr) {
    facts_.lengths.assign(outcome.lengths().begin(), outcome.lengths().end());
  }
  if (is_check_ || !tensors_.outputs.views().empty()) return absl::OkStatus();
  return route_->AddOutputs(outcome, id, tensors_);
}

absl::Status Call::ReadInput(const v1::Pull& pull, absl::Span<std::byte> staged,
                             std::string& data) const {
  MUSTER_ASSIGN_OR_RETURN(const Layout layout,
                          LayoutOf(pull.regions(), tensors_.inputs.size()));
  if (!pull.has_staging_offset()) {
    data.resize(layout.size());
    staged = {reinterpret_cast<std::byte*>(data.data()), data.size()};
  }
  if (std::cmp_greater(layout.size(), staged.size())) {
    return absl::InternalError(
        "the daemon named bytes outside the staging area");
  }
  tensors_.inputs.ReadAll(layout, staged.data());
  return absl::OkStatus();
}

absl::Status Call::WriteOutput(const v1::Output& output,
                               absl::Span<const std::byte> bytes) {
  MUSTER_ASSIGN_OR_RETURN(const Layout layout,
                          LayoutOf(output.regions(), tensors_.outputs.size()));
  if (std::cmp_greater(layout.size(), bytes.size())) {
    return absl::InternalError("the daemon sent too few bytes of output");
  }
  if (!tensors_.keeps_input) tensors_.outputs.WriteAll(bytes.data(), layout);
  NoteProgress(bytes_written_ += layout.size(), tensors_.outputs.size());
  return absl::OkStatus();
}

absl::Status Call::WriteWholeOutput(const std::string& data) const {
  if (std::cmp_not_equal(data.size(), tensors_.outputs.size())) {
    return absl::InternalError("the daemon sent an output of the wrong size");
  }
  if (tensors_.keeps_input) return absl::OkStatus();
  tensors_.outputs.Write(reinterpret_cast<const std::byte*>(data.data()),
                         {.run = tensors_.outputs.size()});
  return absl::OkStatus();
}

absl::Status Call::Complete() {
  MUSTER_RETURN_IF_ERROR(route_->Complete(tensors_));
  if (stand_ins_ != nullptr) MUSTER_RETURN_IF_ERROR(stand_ins_->Check());
  if (adapter_ != nullptr) {
    MUSTER_RETURN_IF_ERROR(adapter_->Finish(tensors_.outputs.views()));
    tensors_.outputs = {};
  }
  if (sizes_ != nullptr) *sizes_ = std::move(facts_.lengths);
  if (source_ != nullptr) *source_ = facts_.source;
  progress_ = 1;
  return absl::OkStatus();
}

}  // namespace muster::client
