// One call as its replica sees it: what was asked, the tensors, and the result.
// Its connection's lock guards it until it is done, and after that it is
// constant.

#pragma once

#include <pthread.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/memory/claim.h"
#include "client/memory/stand_ins.h"
#include "client/ops/adapter.h"
#include "client/session/tensor_route.h"
#include "muster/call_site.h"
#include "muster/tensor.h"
#include "muster/v1/worker.pb.h"

namespace muster::client {

// A replica's place in a subgroup.
struct Subgroup {
  uint64_t key = 0;
  int64_t epoch = 0;
  int rank = 0;
  std::vector<int> ranks;  // Every member's in the group that connected.
  std::vector<std::string> members;  // Their names.
  int64_t inline_bytes = 0;
  mutable std::atomic<bool> closed = false;
};

// As requests name it. Null stands for the group that connected.
inline uint64_t KeyOf(const Subgroup* subgroup) {
  return subgroup != nullptr ? subgroup->key : 0;
}

// Adds a tensor to a descriptor's inputs or outputs.
void AddSpec(DType dtype, const Shape& shape,
             google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs);

// An error unless the regions fit a space of `limit` bytes.
absl::StatusOr<collectives::Layout> LayoutOf(
    const google::protobuf::RepeatedPtrField<v1::Region>& regions,
    int64_t limit);

// What a nest says of itself besides its tensors and its structure.
struct NestDetails {
  // Those of a descriptor's fields that concern paths, flexible inputs and
  // notes.
  v1::Descriptor fields;
};

// What a method of Group asks for. It borrows that method's arguments.
struct CallSpec {
  bool is_point_to_point() const {
    return descriptor.collective() == v1::SEND ||
           descriptor.collective() == v1::RECV;
  }
  // Whether the call has a place in its group's order.
  bool is_ordered() const { return !key && !is_point_to_point(); }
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
  CallSite site;
};

class Call {
 public:
  // What the daemon has said of the call besides its outputs, as in
  // v1::Outcome.
  struct Facts {
    bool verdict = false;
    std::vector<int> voters;
    std::vector<int64_t> lengths;
    int source = 0;
    std::string note;
  };

  // The steps of starting it, in order. Any error is its refusal.

  // Checks how the tensors overlap, and claims their memory. `behind` is as for
  // Claim::Make.
  absl::Status ClaimMemory(const CallSpec& spec, bool behind);
  // Replaces the spec's tensors with those that the daemon is to hear of.
  absl::Status Adapt(CallSpec& spec);
  // Takes the tensors, and describes the call in `request`.
  absl::Status Describe(CallSpec spec, v1::Call& request);
  // Leaves a request that only tells the other replicas the reason.
  void Refuse(const absl::Status& reason, v1::Call& request);
  void SetRoute(std::unique_ptr<TensorRoute> route) {
    route_ = std::move(route);
  }
  void Send(int64_t inline_bytes, v1::Request& request) {
    route_->Send(tensors_, inline_bytes, request);
  }

  // These take what the daemon sent. An error means that the call cannot go on.
  absl::Status Adopt(const v1::Outcome& outcome);
  // Puts the bytes in `staged` if the Pull has a staging offset, else in
  // `data`.
  absl::Status ReadInput(const v1::Pull& pull, absl::Span<std::byte> staged,
                         std::string& data) const;
  absl::Status WriteOutput(const v1::Output& output,
                           absl::Span<const std::byte> bytes);
  absl::Status WriteWholeOutput(const std::string& data) const;
  void NoteProgress(int64_t part, int64_t whole) {
    progress_ = static_cast<double>(part) / static_cast<double>(whole);
  }
  // Gives the caller all that a call that has succeeded owes it.
  absl::Status Complete();
  // As TensorRoute::Abandon.
  bool Abandon() { return route_->Abandon(); }
  // After any end: lets go of all but the results.
  void ReleaseMemory();

  CallTensors& tensors() { return tensors_; }
  bool is_commit() const { return is_commit_; }
  bool is_check() const { return is_check_; }
  const Facts& facts() const { return facts_; }
  double progress() const { return progress_; }
  internal::Results results() const {
    if (stand_ins_) return {stand_ins_->given(), {}};
    return adapter_ ? adapter_->results()
                    : internal::Results(tensors_.outputs.views(), {});
  }

  uint64_t id = 0;
  // Null for the group that connected. A call that makes a subgroup gets it
  // from the daemon.
  std::shared_ptr<const Subgroup> subgroup;
  int group_size = 0;  // When it was sent.
  Claim::Order order = nullptr;
  Claim claim;
  // Of a check: whether the replica has launched it on its delegate.
  bool launched = false;
  // Whether its roll call is over, and its tensors move.
  bool planned = false;
  CallSite site;
  pthread_t caller = pthread_self();
  // A Send or a Recv of another thread than the program's. Whoever waits for
  // it, the program may be anywhere.
  bool in_background = false;
  mutable int waiters = 0;  // Threads.
  absl::Status status;
  std::atomic<bool> done = false;
  std::vector<std::function<void()>> on_done;

 private:
  bool is_commit_ = false;
  bool is_check_ = false;
  CallTensors tensors_;
  std::unique_ptr<TensorRoute> route_;
  std::unique_ptr<Adapter> adapter_;
  std::unique_ptr<StandIns> stand_ins_;
  // Inputs that the call has replaced. Were they freed while they are claimed,
  // a new tensor at their address would be taken for one of them.
  std::vector<TensorView> originals_;

  Facts facts_;
  // Where the caller wants two of those.
  std::vector<int64_t>* sizes_ = nullptr;
  int* source_ = nullptr;
  int64_t bytes_written_ = 0;
  std::atomic<double> progress_ = 0;
};

}  // namespace muster::client
