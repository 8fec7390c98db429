#include "client/call.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/arithmetic.h"
#include "client/gpu/gpu_call.h"
#include "client/gpu/host_staged_call.h"
#include "client/overlaps.h"
#include "collectives/descriptor.h"
#include "collectives/fault.h"
#include "collectives/limits.h"
#include "proto/local_channel.h"

namespace muster::client {
namespace {

using collectives::Region;
using Regions = google::protobuf::RepeatedPtrField<v1::Region>;

template <typename View>
void Describe(absl::Span<const View> views,
              google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs) {
  specs.Reserve(static_cast<int>(views.size()));
  for (const View& view : views)
    client::Describe(view.dtype(), view.shape(), specs);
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
    const absl::StatusOr<Tensor> copy = Tensor::CopyOf(views[i]);
    if (!copy.ok()) return copy.status();
    inputs.Add(*copy);
  }
  return absl::OkStatus();
}

Region Decode(const v1::Region& region) {
  return {region.offset(), region.run(), region.count(), region.stride()};
}

// The regions' size in all, if they fit a space of `limit` bytes.
absl::StatusOr<int64_t> SizeOf(const Regions& regions, int64_t limit) {
  int64_t size = 0;
  for (const v1::Region& message : regions) {
    const Region region = Decode(message);
    if (!region.FitsIn(limit) || region.size() > limit - size) {
      return absl::InternalError("the daemon named bytes outside a tensor");
    }
    size += region.size();
  }
  return size;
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
    const absl::StatusOr<Tensor> converted = Convert(input, shape, dtype);
    if (!converted.ok()) return converted.status();
    inputs.Add(*converted);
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

void Describe(DType dtype, const Shape& shape,
              google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs) {
  v1::TensorSpec& spec = *specs.Add();
  spec.set_dtype(static_cast<v1::DType>(dtype));
  spec.mutable_shape()->Add(shape.begin(), shape.end());
}

Call::Call() = default;
Call::~Call() = default;

absl::Status Call::ClaimMemory(const CallSpec& spec, bool behind) {
  absl::StatusOr<Overlaps> overlaps =
      FindOverlaps(spec.inputs, spec.outputs, FlowOf(spec.descriptor));
  if (!overlaps.ok()) return overlaps.status();
  const collectives::Traits& traits = collectives::TraitsOf(
      static_cast<collectives::Collective>(spec.descriptor.collective()));
  if (!overlaps->unwritten.empty()) {
    // With splits of their own, equal tensors may have different parts.
    if (traits.reduces && !spec.descriptor.splits().empty())
      return CheckOutputs(spec.outputs);
    stand_ins = std::make_unique<StandIns>(
        spec.outputs, std::move(overlaps->unwritten), !traits.reduces);
  }
  keeps_input = overlaps->keeps_input;
  overwritten = std::move(overlaps->overwritten);
  if (!overwritten.empty() || MayReplaceInputs(spec))
    originals = DenseAndSparseInputs(spec);
  if (!spec.sparse().empty())
    overlaps->reads = Footprint(absl::MakeConstSpan(originals));
  return claim.Make(std::move(overlaps->reads), std::move(overlaps->writes),
                    order, behind, traits.name);
}

absl::Status Call::Adapt(CallSpec& spec) {
  if (stand_ins != nullptr) {
    if (absl::Status error = stand_ins->Allocate(); !error.ok()) return error;
    spec.outputs = stand_ins->outputs();
  }
  if (spec.adapter == nullptr) return absl::OkStatus();
  adapter = std::move(spec.adapter);
  if (absl::Status error = adapter->Begin(spec.outputs); !error.ok())
    return error;
  spec.inputs = adapter->inputs();
  spec.outputs = {};
  overwritten.clear();
  return absl::OkStatus();
}

void Call::Prepare(CallSpec spec, v1::Call& request) {
  v1::Descriptor& descriptor = *request.mutable_call();
  descriptor = std::move(spec.descriptor);
  is_commit = descriptor.collective() == v1::COMMIT;
  sizes = spec.sizes;
  source = spec.source;
  if (subgroup != nullptr) request.set_group(subgroup->key);

  if (spec.key) request.set_key(*spec.key);
  if (spec.timeout && *spec.timeout > absl::ZeroDuration()) {
    request.set_timeout_seconds(absl::ToDoubleSeconds(*spec.timeout));
  }
  if (!spec.name.empty()) {
    descriptor.set_name(
        collectives::Printable(spec.name, collectives::kMaxNameBytes));
  }

  absl::Status refusal = CheckArguments(spec);
  if (refusal.ok() && !descriptor.shape_only())
    refusal = AddInputs(spec.inputs, overwritten, inputs);
  if (refusal.ok()) {
    outputs.Reserve(spec.outputs.size());
    for (const Tensor& output : spec.outputs) outputs.Add(output);
    if (descriptor.inputs().empty()) {
      Describe(spec.inputs, *descriptor.mutable_inputs());
      descriptor.set_outputs_as_inputs(!spec.outputs.empty() &&
                                       AreAlike(spec.inputs, spec.outputs));
    }
    if (!descriptor.outputs_as_inputs())
      Describe(outputs.views(), *descriptor.mutable_outputs());

    // With room for the rest of the request.
    if (descriptor.ByteSizeLong() < proto::kMaxRequestBytes - 1024) return;
    refusal = absl::ResourceExhaustedError(
        "the nest's shapes, keys and strings take more than 8 MiB to describe, "
        "which is the "
        "limit");
  }
  Refuse(refusal, request);
}

void Call::Refuse(const absl::Status& reason, v1::Call& request) {
  v1::Descriptor& descriptor = *request.mutable_call();
  claim.Release();
  gpu.reset();
  inputs = {};
  outputs = {};
  descriptor.clear_inputs();
  descriptor.clear_outputs();
  descriptor.clear_outputs_as_inputs();
  descriptor.clear_splits();
  descriptor.clear_structure();
  descriptor.clear_dense_rows();
  descriptor.clear_paths();
  descriptor.clear_flexible();
  descriptor.clear_note();
  descriptor.clear_constant_paths();
  descriptor.mutable_refusal()->set_code(static_cast<int>(reason.code()));
  descriptor.mutable_refusal()->set_message(
      collectives::Printable(reason.message(), collectives::kMaxReasonBytes));
}

void Call::ReleaseMemory() {
  claim.Release();
  // To free memory on a GPU would wait for that, under the lock.
  std::erase_if(originals, [](const TensorView& view) { return !view.gpu(); });
  inputs = {};
  input_place.reset();
  output_place.reset();
}

absl::Status Call::Adopt(const v1::Outcome& outcome) {
  verdict = outcome.verdict();
  voters.assign(outcome.voters().begin(), outcome.voters().end());
  sender = outcome.source();
  if (adapter != nullptr && std::count(outcome.densified().begin(),
                                       outcome.densified().end(), true) > 0) {
    if (absl::Status error = adapter->Densify(outcome.densified(), inputs);
        !error.ok())
      return error;
  }
  if (!outcome.inputs().empty()) {
    if (absl::Status error = ConvertInputs(outcome, inputs); !error.ok())
      return error;
  }
  if (!outcome.note().empty()) note = outcome.note();
  if (sizes != nullptr) {
    lengths.assign(outcome.lengths().begin(), outcome.lengths().end());
  }
  if (!outputs.views().empty()) return absl::OkStatus();
  if (gpu != nullptr) return gpu->AddOutputs(outcome, outputs);
  outputs.Reserve(outcome.outputs_size());
  for (const v1::TensorSpec& spec : outcome.outputs()) {
    absl::StatusOr<Tensor> output =
        Tensor::Empty(Shape(spec.shape().begin(), spec.shape().end()),
                      static_cast<DType>(spec.dtype()));
    if (!output.ok()) return output.status();
    outputs.Add(*output);
  }
  return absl::OkStatus();
}

absl::Status Call::Supply(const v1::Pull& pull, absl::Span<std::byte> staged,
                          std::string& data) const {
  const absl::StatusOr<int64_t> size = SizeOf(pull.regions(), inputs.size());
  if (!size.ok()) return size.status();
  if (!pull.has_staging_offset()) {
    data.resize(*size);
    staged = {reinterpret_cast<std::byte*>(data.data()), data.size()};
  }
  if (std::cmp_greater(*size, staged.size())) {
    return absl::InternalError(
        "the daemon named bytes outside the staging area");
  }
  std::byte* stream = staged.data();
  for (const v1::Region& region : pull.regions()) {
    inputs.Read(Decode(region), stream);
    stream += Decode(region).size();
  }
  return absl::OkStatus();
}

absl::Status Call::Take(const v1::Output& output,
                        absl::Span<const std::byte> bytes) {
  const absl::StatusOr<int64_t> size = SizeOf(output.regions(), outputs.size());
  if (!size.ok()) return size.status();
  if (std::cmp_greater(*size, bytes.size())) {
    return absl::InternalError("the daemon sent too few bytes of output");
  }
  const std::byte* stream = bytes.data();
  for (const v1::Region& region : output.regions()) {
    if (!keeps_input) outputs.Write(stream, Decode(region));
    stream += Decode(region).size();
  }
  bytes_taken += *size;
  progress =
      static_cast<double>(bytes_taken) / static_cast<double>(outputs.size());
  return absl::OkStatus();
}

absl::Status Call::TakeWhole(const std::string& data) const {
  if (std::cmp_not_equal(data.size(), outputs.size())) {
    return absl::InternalError("the daemon sent an output of the wrong size");
  }
  if (keeps_input) return absl::OkStatus();
  outputs.Write(reinterpret_cast<const std::byte*>(data.data()),
                {.run = outputs.size()});
  return absl::OkStatus();
}

absl::Status Call::Complete() {
  absl::Status copied;
  if (gpu != nullptr && !keeps_input) copied = gpu->Unstage();
  if (detour != nullptr) copied = detour->End(outputs, !keeps_input);
  if (copied.ok() && stand_ins != nullptr) copied = stand_ins->Check();
  if (!copied.ok()) return copied;
  if (adapter != nullptr) {
    if (absl::Status error = adapter->Finish(outputs.views()); !error.ok())
      return error;
    outputs = {};
  }
  if (sizes != nullptr) *sizes = std::move(lengths);
  if (source != nullptr) *source = sender;
  progress = 1;
  return absl::OkStatus();
}

}  // namespace muster::client
