#include "client/session/host_memory_client.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cluster/host/stderr_writer.h"
#include "collectives/base/status_macros.h"

namespace muster::client {
namespace {

// Inputs go with their calls while those in flight add up to less than this.
constexpr int64_t kMostEagerBytes = int64_t{8} << 20;

void Describe(const HostMemoryClient::Range& range, v1::Place& message) {
  message.set_buffer(range.buffer);
  message.set_offset(range.offset);
}

}  // namespace

absl::StatusOr<Tensor> HostMemoryClient::Empty(const Shape& shape, DType dtype,
                                               int64_t bytes) {
  // The kernel gives a memfd its pages only as they are touched, and has no way
  // to refuse them then. So ask it first whether it could give this many.
  if (absl::StatusOr<Tensor> trial = Tensor::Empty(shape, dtype); !trial.ok()) {
    return trial;
  }
  const int64_t size = std::max<int64_t>(bytes, 1);
  const proto::UniqueFd memory =
      proto::CreateSharedMemory("muster-buffer", size);
  const std::shared_ptr<SharedMemory> mapping =
      memory.valid() ? SharedMemory::Map(memory.get(), size) : nullptr;
  if (mapping == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "Cannot share ", size, " bytes: ", std::strerror(errno), "."));
  }
  Tensor tensor(mapping->data(), dtype, shape, {}, mapping);

  const MutexLock lock(connection_.mutex);
  if (!connection_.error().ok()) return connection_.error();
  if (!connection_.is_local()) return tensor;
  ReleaseUnused();  // The new buffer may have an old one's address.
  const uint64_t id = connection_.NewId();
  // It works as ordinary memory too, should the socket be full.
  if (!connection_.Share(id, memory.get())) return tensor;
  MUSTER_RETURN_IF_ERROR(connection_.AwaitShared(id).status());
  by_address_[mapping->data()] = {id, mapping};
  return tensor;
}

void HostMemoryClient::ReleaseUnused() {
  connection_.mutex.AssertHeld();
  // Or this thread could be making their registry during a fork, and the child
  // would wait for that for ever.
  if (!by_address_.empty()) SharedMemory::DropOldCopies();
  for (auto next = by_address_.begin(); next != by_address_.end();) {
    const auto entry = next++;
    if (!entry->second.mapping.expired()) continue;
    v1::Request request;
    request.mutable_unshare()->set_buffer(entry->second.id);
    connection_.Send(request);
    by_address_.erase(entry);
  }
}

// The range must lie in one buffer and have its pages to itself. Pages are
// taken back from a frozen daemon by copying them, which could undo what the
// program writes beside the range meanwhile.
std::optional<HostMemoryClient::Range> HostMemoryClient::Find(
    const std::byte* data, int64_t size) const {
  auto entry = by_address_.upper_bound(data);
  if (entry == by_address_.begin()) return std::nullopt;
  --entry;
  Range range{entry->second.id, entry->second.mapping.lock(),
              data - entry->first, size};
  const int64_t end = range.offset + size;
  const int64_t page = getpagesize();
  if (range.mapping == nullptr || end > range.mapping->size() ||
      range.offset % page != 0 ||
      (end % page != 0 && end != range.mapping->size())) {
    return std::nullopt;
  }
  return range;
}

void HostCall::Send(const CallTensors& tensors, int64_t inline_bytes,
                    v1::Request& request) {
  client_.connection_.mutex.AssertHeld();
  const int64_t bytes = tensors.inputs.size();
  const std::byte* const contiguous = tensors.inputs.contiguous_data();
  std::vector<std::byte> packed;
  absl::Span<const std::byte> data;
  if (bytes <= inline_bytes && client_.eager_bytes_ < kMostEagerBytes) {
    client_.eager_bytes_ += eager_bytes_ = bytes;
    if (contiguous == nullptr) {
      packed.resize(bytes);
      tensors.inputs.Read({.run = bytes}, packed.data());
    }
    data = {contiguous ? contiguous : packed.data(),
            static_cast<size_t>(bytes)};
  } else {
    input_ = client_.Find(contiguous, bytes);
  }
  // The daemon copies nothing from a place to itself.
  output_ = tensors.keeps_input
                ? input_
                : client_.Find(tensors.outputs.contiguous_data(),
                               tensors.outputs.size());
  v1::Call& message = *request.mutable_call();
  if (input_) Describe(*input_, *message.mutable_input_place());
  if (output_) Describe(*output_, *message.mutable_output_place());
  client_.connection_.Send(request, data);
}

absl::Status HostCall::AddOutputs(const v1::Outcome& outcome, uint64_t /*call*/,
                                  CallTensors& tensors) {
  tensors.outputs.Reserve(outcome.outputs_size());
  for (const v1::TensorSpec& spec : outcome.outputs()) {
    MUSTER_ASSIGN_OR_RETURN(
        Tensor output,
        Tensor::Empty(Shape(spec.shape().begin(), spec.shape().end()),
                      static_cast<DType>(spec.dtype())));
    tensors.outputs.Add(output);
  }
  return absl::OkStatus();
}

void HostCall::Release() {
  client_.connection_.mutex.AssertHeld();
  client_.eager_bytes_ -= eager_bytes_;
  for (std::optional<HostMemoryClient::Range>* held : {&input_, &output_}) {
    const auto range = std::exchange(*held, std::nullopt);
    // A daemon that wakes would go on with the call for a moment: writing to
    // the caller's memory, and sending peers whatever the caller has put there
    // since.
    if (range && client_.connection_.daemon_may_wake() &&
        !range->mapping->Detach(range->offset, range->size)) {
      cluster::WriteToStderr(
          "muster: no memory to take a buffer back from the daemon.\n");
      std::abort();
    }
  }
}

}  // namespace muster::client
