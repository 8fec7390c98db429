// One call as its replica sees it: what was asked, the tensors, and the result.
// Its Session's lock guards it until it is done, and after that it is constant.

#ifndef MUSTER_CLIENT_CALL_H_
#define MUSTER_CLIENT_CALL_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/adapter.h"
#include "client/claim.h"
#include "client/shared_buffers.h"
#include "client/stand_ins.h"
#include "client/tensor_space.h"
#include "muster/tensor.h"
#include "muster/v1/worker.pb.h"

namespace muster::client {

class GpuCall;
class HostStagedCall;

// A replica's place in a subgroup.
struct Subgroup {
  uint64_t key = 0;
  int64_t epoch = 0;
  int rank = 0;
  std::vector<int> ranks;  // Every member's in the group that connected.
  int64_t inline_bytes = 0;
  mutable std::atomic<bool> closed = false;
};

// Adds a tensor to a descriptor's inputs or outputs.
void Describe(DType dtype, const Shape& shape,
              google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs);

// What a nest says of itself besides its tensors and its structure.
struct NestDetails {
  // Those of a descriptor's fields that concern paths, flexible inputs and
  // notes.
  v1::Descriptor fields;
};

// What a method of Group asks for. It borrows that method's arguments.
struct CallSpec {
  // Whether the call has a place in its group's order.
  bool is_ordered() const {
    return !key && descriptor.collective() != v1::SEND &&
           descriptor.collective() != v1::RECV;
  }
  absl::Span<const IndexedSlices> sparse() const {
    return adapter ? adapter->sparse() : absl::Span<const IndexedSlices>();
  }

  // All but the outputs, the name and the refusal. If it has no inputs either,
  // those below are added.
  v1::Descriptor descriptor;
  absl::Span<const TensorView> inputs;
  absl::Span<const Tensor> outputs;
  // If set, it takes the place of both.
  std::unique_ptr<Adapter> adapter;
  std::shared_ptr<const Subgroup> subgroup;
  absl::string_view name;
  std::optional<int64_t> key;
  std::optional<absl::Duration> timeout;
  std::vector<int64_t>* sizes = nullptr;
  int* source = nullptr;
  absl::Status refusal;
  // Whether the caller will wait for the call straight away.
  bool awaited = false;
};

struct Call {
  Call();
  ~Call();

  // The steps of starting it, in order. An error from the first two is the
  // spec's refusal.

  // Checks how the tensors overlap, and claims their memory. `behind` is as for
  // Claim::Make.
  absl::Status ClaimMemory(const CallSpec& spec, bool behind);
  // Replaces the spec's tensors with those that the daemon is to hear of.
  absl::Status Adapt(CallSpec& spec);
  // Takes the tensors, and describes the call in `request`. A bad argument
  // makes it a refusal, so that the other replicas hear of it.
  void Prepare(CallSpec spec, v1::Call& request);
  void Refuse(const absl::Status& reason, v1::Call& request);

  // These take what the daemon sent. An error means that the call cannot go on.
  absl::Status Adopt(const v1::Outcome& outcome);
  // Puts the bytes in `staged` if the Pull has a staging offset, else in
  // `data`.
  absl::Status Supply(const v1::Pull& pull, absl::Span<std::byte> staged,
                      std::string& data) const;
  absl::Status Take(const v1::Output& output,
                    absl::Span<const std::byte> bytes);
  absl::Status TakeWhole(const std::string& data) const;
  // Gives the caller all that a call that has succeeded owes it.
  absl::Status Complete();
  // After any end: lets go of all but the results.
  void ReleaseMemory();

  internal::Results results() const {
    if (stand_ins) return {stand_ins->given(), {}};
    return adapter ? adapter->results()
                   : internal::Results(outputs.views(), {});
  }

  uint64_t id = 0;
  bool is_commit = false;
  // Null for the group that connected. A call that makes a subgroup gets it
  // from the daemon.
  std::shared_ptr<const Subgroup> subgroup;
  std::unique_ptr<Adapter> adapter;
  TensorSpace<TensorView> inputs;
  TensorSpace<Tensor> outputs;
  // With tensors on a GPU, it has one of these.
  std::unique_ptr<GpuCall> gpu;
  std::unique_ptr<HostStagedCall> detour;
  Claim::Order order = nullptr;
  // Inputs that the call has replaced. Were they freed while they are claimed,
  // a new tensor at their address would be taken for one of them.
  std::vector<TensorView> originals;
  Claim claim;
  // As in Overlaps.
  bool keeps_input = false;
  std::vector<size_t> overwritten;
  std::unique_ptr<StandIns> stand_ins;
  // Where the daemon works on them in place.
  std::optional<SharedBuffers::Place> input_place;
  std::optional<SharedBuffers::Place> output_place;
  // How much of the session's allowance for inputs sent with their calls it
  // uses.
  int64_t eager_bytes = 0;

  std::vector<int64_t>* sizes = nullptr;
  std::vector<int64_t> lengths;
  int* source = nullptr;
  int sender = 0;
  std::string note;  // As in v1::Outcome.
  bool verdict = false;
  std::vector<int> voters;
  int64_t bytes_taken = 0;
  std::atomic<double> progress = 0;
  absl::Status status;
  std::atomic<bool> done = false;
  std::vector<std::function<void()>> on_done;
};

}  // namespace muster::client

#endif  // MUSTER_CLIENT_CALL_H_
