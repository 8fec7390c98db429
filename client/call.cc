#include "client/call.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/arithmetic.h"
#include "client/gpu/gpu_call.h"
#include "client/gpu/host_detour.h"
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

// Whether each element of the result comes from the same element of the inputs.
bool IsElementwise(v1::Collective collective) {
  return collective == v1::ALL_REDUCE || collective == v1::REDUCE ||
         collective == v1::BROADCAST;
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

void Call::Prepare(CallSpec spec, v1::Call& request) {
  v1::Descriptor& descriptor = *request.mutable_call();
  descriptor = std::move(spec.descriptor);
  is_commit = descriptor.collective() == v1::COMMIT;
  sizes = spec.sizes;
  source = spec.source;
  subgroup = std::move(spec.subgroup);
  if (subgroup != nullptr) request.set_group(subgroup->key);
  adapter = std::move(spec.adapter);

  if (spec.key) request.set_key(*spec.key);
  if (spec.timeout && *spec.timeout > absl::ZeroDuration()) {
    request.set_timeout_seconds(absl::ToDoubleSeconds(*spec.timeout));
  }
  if (!spec.name.empty()) {
    descriptor.set_name(
        collectives::Printable(spec.name, collectives::kMaxNameBytes));
  }

  absl::Status refusal = CheckArguments(spec);
  if (refusal.ok()) {
    for (const TensorView& input : spec.inputs) refusal.Update(input.status());
  }
  if (refusal.ok()) {
    refusal = Arrange(
        descriptor.shape_only() ? absl::Span<const TensorView>() : spec.inputs,
        spec.outputs, IsElementwise(descriptor.collective()), inputs, outputs,
        overwritten);
  }
  if (refusal.ok()) {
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

absl::Status Call::Adopt(const v1::Outcome& outcome) {
  verdict = outcome.verdict();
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
    outputs.Write(stream, Decode(region));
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
  outputs.Write(reinterpret_cast<const std::byte*>(data.data()),
                {.run = outputs.size()});
  return absl::OkStatus();
}

absl::Status Call::Complete() {
  if (absl::Status error = gpu      ? gpu->Unstage()
                           : detour ? detour->End(outputs)
                                    : absl::OkStatus();
      !error.ok())
    return error;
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
