#include "client/session/route_choice.h"

#include <algorithm>
#include <utility>

#include "client/session/gpu_call.h"
#include "client/session/host_staged_call.h"
#include "collectives/base/status_macros.h"
#include "collectives/tensor/tensor_copy.h"

namespace muster::client {
namespace {

template <typename Test>
bool AnyTensor(const CallSpec& spec, Test test) {
  return std::any_of(spec.inputs.begin(), spec.inputs.end(), test) ||
         std::any_of(spec.outputs.begin(), spec.outputs.end(), test);
}

// Whether all whose place matters are on the GPU.
bool AreAllOn(int gpu, const CallSpec& spec) {
  const auto is_there = [gpu](const TensorView& view) {
    return view.gpu() && view.gpu()->index == gpu;
  };
  const auto is_there_or_empty = [&](const TensorView& view) {
    return is_there(view) || view.num_bytes() == 0;
  };
  if (spec.outputs.empty())
    return std::all_of(spec.inputs.begin(), spec.inputs.end(), is_there);
  return std::all_of(spec.outputs.begin(), spec.outputs.end(),
                     is_there_or_empty) &&
         (spec.descriptor.shape_only() ||
          std::all_of(spec.inputs.begin(), spec.inputs.end(),
                      is_there_or_empty));
}

}  // namespace

absl::Status CheckNoCapture(const CallSpec& spec) {
  std::optional<Gpu> checked;
  const auto is_captured = [&](const TensorView& view) {
    if (!view.gpu() || std::exchange(checked, view.gpu()) == view.gpu())
      return false;
    const absl::StatusOr<const collectives::Cuda*> cuda =
        collectives::LoadCuda();
    return cuda.ok() && (*cuda)->IsCapturing(*view.gpu());
  };
  const auto has_captured = [&](const IndexedSlices& slices) {
    return is_captured(slices.values);
  };
  if (!AnyTensor(spec, is_captured) &&
      std::none_of(spec.sparse().begin(), spec.sparse().end(), has_captured))
    return absl::OkStatus();
  return absl::UnimplementedError(
      "a tensor's stream is being captured into a CUDA graph, whose replays "
      "would lack this call");
}

absl::StatusOr<std::unique_ptr<TensorRoute>> ChooseRoute(HostMemoryClient& host,
                                                         GpuMemoryClient* gpu,
                                                         CallSpec& spec,
                                                         CallTensors& tensors) {
  const bool on_gpu = AnyTensor(
      spec, [](const TensorView& view) { return view.gpu().has_value(); });
  if ((!on_gpu && gpu == nullptr) ||
      AnyTensor(spec,
                [](const TensorView& view) { return !view.status().ok(); })) {
    return std::make_unique<HostCall>(host);
  }
  const bool reads = !spec.descriptor.shape_only();
  if (gpu != nullptr) {
    absl::Status status;
    const auto check = [&](const TensorView& view) {
      status.Update(CheckPlace(gpu->cuda(), gpu->gpu(), view));
    };
    if (reads) std::for_each(spec.inputs.begin(), spec.inputs.end(), check);
    std::for_each(spec.outputs.begin(), spec.outputs.end(), check);
    if (!status.ok()) return status;
    if (!on_gpu) return std::make_unique<HostCall>(host);
    if (AreAllOn(gpu->gpu(), spec) && gpu->CanShare()) {
      absl::StatusOr<std::unique_ptr<GpuCall>> call = GpuCall::Begin(
          *gpu, spec.inputs, reads, spec.outputs, tensors.overwritten);
      if (!absl::IsResourceExhausted(call.status())) return call;
      gpu->WarnOfHostPath(call.status());
    }
  }
  MUSTER_ASSIGN_OR_RETURN(
      std::unique_ptr<HostStagedCall> staged,
      HostStagedCall::Begin(host, spec.inputs, reads, spec.outputs));
  // It has copied those.
  std::erase_if(tensors.overwritten, [&](size_t input) {
    return spec.inputs[input].gpu().has_value();
  });
  spec.inputs = staged->inputs();
  spec.outputs = staged->outputs();
  return staged;
}

}  // namespace muster::client
