// What a Session does for tensors on GPUs.

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/gpu/gpu_call.h"
#include "client/gpu/host_staged_call.h"
#include "client/session.h"
#include "cluster/stderr_writer.h"
#include "collectives/fault.h"
#include "collectives/gpu/tensor_copy.h"

namespace muster::client {
namespace {

constexpr int64_t kLeastStagingBytes = int64_t{2} << 20;

// With room for somewhat larger calls.
int64_t StagingSizeFor(int64_t bytes) {
  const auto grain =
      std::max(kLeastStagingBytes,
               static_cast<int64_t>(std::bit_floor<uint64_t>(bytes) / 4));
  return (bytes + grain - 1) / grain * grain;
}

void WarnOfHostPath(const std::string& device, const absl::Status& reason) {
  cluster::WriteToStderr(
      absl::StrCat("muster: the tensors of ", device,
                   " go through host memory, as this process cannot "
                   "share that GPU with its daemon: ",
                   reason.message(), "\n"));
}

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

void Session::FindGpu() {
  const bool is_local = channel_ != nullptr && channel_->staging() != nullptr;
  const absl::StatusOr<const collectives::Cuda*> cuda =
      collectives::Cuda::Load();
  const absl::StatusOr<int> gpu =
      cuda.ok() ? (*cuda)->FindGpu(joined_.gpu_bus_id()) : cuda.status();
  if (gpu.ok()) {
    gpu_link_ = std::make_unique<GpuIpcCache>(
        **cuda, *gpu, ids_, [this](v1::Request& request) { Send(request); });
    if (!is_local) shares_gpu_ = false;
  } else if (is_local) {
    WarnOfHostPath(device_, gpu.status());
  }
}

std::optional<Gpu> Session::gpu() const {
  if (gpu_link_ == nullptr) return std::nullopt;
  return Gpu{gpu_link_->gpu()};
}

absl::StatusOr<std::shared_ptr<const GpuIpcCache::DaemonBuffer>>
Session::Borrow(Lock& lock, int64_t bytes) {
  ReleaseUnusedBuffers();
  const uint64_t id = ++ids_;
  v1::Request request;
  request.mutable_allocate()->set_buffer(id);
  request.mutable_allocate()->set_bytes(bytes);
  Send(request);
  const absl::StatusOr<std::string> handle = AwaitShared(lock, id);
  if (!handle.ok()) return handle.status();
  return gpu_link_->Borrow(id, *handle, bytes);
}

// IPC may not work though both see the GPU, as from another container. The
// first staging memory tells.
bool Session::SharesGpu(Lock& lock) {
  if (shares_gpu_) return *shares_gpu_;
  absl::StatusOr<std::shared_ptr<const GpuIpcCache::DaemonBuffer>> trial =
      Borrow(lock, kLeastStagingBytes);
  if (trial.ok()) {
    gpu_link_->AddStaging(*trial, kLeastStagingBytes / 16);
    shares_gpu_ = true;
  } else if (absl::IsInternal(trial.status()) && !shares_gpu_) {
    WarnOfHostPath(device_, trial.status());
    shares_gpu_ = false;
  }
  return shares_gpu_.value_or(false);
}

absl::StatusOr<Tensor> Session::EmptyOnGpu(const Shape& shape, DType dtype,
                                           int64_t bytes) {
  Lock lock(mutex_);
  if (bytes > 0 && SharesGpu(lock)) {
    const absl::StatusOr<std::shared_ptr<const GpuIpcCache::DaemonBuffer>>
        buffer = Borrow(lock, bytes);
    if (!buffer.ok()) return buffer.status();
    return Tensor(collectives::PointerTo((*buffer)->base), dtype, shape, {},
                  *buffer)
        .On(gpu());
  }
  if (!error_.ok()) return error_;
  lock.unlock();

  const collectives::Cuda& cuda = gpu_link_->cuda();
  absl::StatusOr<Tensor> own = Tensor::Empty(shape, dtype, gpu());
  if (!own.ok() || bytes == 0) return own;
  const absl::StatusOr<Gpu> stream = cuda.CopyStream(gpu_link_->gpu());
  if (!stream.ok()) return stream.status();
  absl::Status status =
      cuda.Zero(collectives::AddressOf(own->data()), bytes, *stream);
  status.Update(cuda.Synchronize(*stream));
  if (!status.ok()) return status;
  return own;
}

absl::Status Session::Route(CallSpec& spec, Call& call) {
  const bool on_gpu = AnyTensor(
      spec, [](const TensorView& view) { return view.gpu().has_value(); });
  if ((!on_gpu && gpu_link_ == nullptr) ||
      AnyTensor(spec,
                [](const TensorView& view) { return !view.status().ok(); })) {
    return absl::OkStatus();
  }
  const bool reads = !spec.descriptor.shape_only();
  if (gpu_link_ != nullptr) {
    absl::Status status;
    const auto check = [&](const TensorView& view) {
      status.Update(CheckPlace(gpu_link_->cuda(), gpu_link_->gpu(), view));
    };
    if (reads) std::for_each(spec.inputs.begin(), spec.inputs.end(), check);
    std::for_each(spec.outputs.begin(), spec.outputs.end(), check);
    if (!status.ok() || !on_gpu) return status;
    if (Lock lock(mutex_);
        AreAllOn(gpu_link_->gpu(), spec) && SharesGpu(lock)) {
      call.gpu = std::make_unique<GpuCall>(gpu_link_->cuda(), gpu_link_->gpu(),
                                           spec.inputs, spec.outputs);
      return absl::OkStatus();
    }
  }
  absl::StatusOr<std::unique_ptr<HostStagedCall>> detour =
      HostStagedCall::Begin(spec.inputs, reads, spec.outputs);
  if (!detour.ok()) return detour.status();
  call.detour = *std::move(detour);
  // It has copied those.
  std::erase_if(call.overwritten, [&](size_t input) {
    return spec.inputs[input].gpu().has_value();
  });
  spec.inputs = call.detour->inputs();
  spec.outputs = call.detour->outputs();
  return absl::OkStatus();
}

absl::Status Session::Stage(Call& call) {
  Lock lock(mutex_);
  const int64_t bytes = call.gpu->PlanStaging(
      *gpu_link_, call.inputs.views(), call.overwritten, call.outputs.views());
  std::shared_ptr<const GpuIpcCache::DaemonBuffer> staging;
  if (bytes > 0) staging = gpu_link_->TakeStaging(bytes);
  if (bytes > 0 && staging == nullptr) {
    auto buffer = Borrow(lock, StagingSizeFor(bytes));
    if (absl::IsResourceExhausted(buffer.status())) {
      DropIdleStaging(lock);  // All of it is too small.
      buffer = Borrow(lock, StagingSizeFor(bytes));
    }
    if (!buffer.ok()) return buffer.status();
    gpu_link_->AddStaging(*buffer, bytes);
    staging = gpu_link_->TakeStaging(bytes);
  }
  absl::Status status = call.gpu->TakeResources(*gpu_link_, std::move(staging));
  if (status.ok()) {
    lock.unlock();
    status = call.gpu->Stage();
    lock.lock();
  }
  if (!status.ok()) call.gpu->Release(*gpu_link_);
  return status;
}

void Session::DropIdleStaging(Lock& lock) {
  const std::future<void> dropped = gpu_link_->DropIdleStaging();
  lock.unlock();
  dropped.wait_for(GpuIpcCache::kUnmapPatience);
  lock.lock();
  ReleaseUnusedBuffers();
}

}  // namespace muster::client
