// A worker's part in electing the resolver through etcd and, while it has that,
// in storing its views. A state machine; one thread calls it.
//
// Only a write that etcd accepts shows that a resolver is still in office, so
// no view is announced before that, and no clock is trusted. For the same
// reason one that cannot reach etcd may stay: it grants nothing, and has its
// workers ask etcd themselves. A worker with a sound resolver asks nothing.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cluster/resolver/resolver.h"
#include "cluster/resolver/store.h"
#include "cluster/spec/spec.h"

namespace muster::cluster {

class Election final : public Resolver::Store {
 public:
  class Host {
   public:
    virtual ~Host() = default;
    // OnReply answers it, later and within its timeout. There is one at most.
    virtual void Ask(const StoreRequest& request) = 0;
    // Starts a resolver with this store, which is to last until StepDown.
    virtual Resolver& Lead(const StoreRequest::Views& stored) = 0;
    // Ends it, and closes its links, by which the workers hear of that.
    virtual void StepDown() = 0;
    // The resolver is now in that worker, which may be this one.
    virtual void Follow(int worker) = 0;
  };

  // Both references must outlive it.
  Election(const ClusterSpec& spec, int worker, uint64_t incarnation,
           Host& host);

  // Call it about every 50 ms. `is_served` is whether this worker hears from a
  // resolver that reaches etcd.
  void Tick(absl::Time now, bool is_served);
  void OnReply(const absl::StatusOr<StoreReply>& reply);
  // Stands no more, and frees the office at once if it has that.
  void Resign();
  bool has_resigned() const { return resigns_ && lease_ == 0; }

  // Why the last request failed, in words that name etcd; or empty.
  const std::string& fault() const { return fault_; }

 private:
  using Kind = StoreRequest::Kind;

  void Put(const std::string& job, std::shared_ptr<const View> view) override;

  void Ask(Kind kind);
  void AskNext();
  void OnOffice(const StoreRequest& request, const StoreReply& reply);
  void OnWritten(const StoreRequest::Views& views);
  void SetFault(std::string fault);
  void StepDown();

  const ClusterSpec& spec_;
  const int worker_;
  const uint64_t incarnation_;
  Host& host_;

  absl::Time now_ = absl::InfinitePast();
  bool is_served_ = false;
  bool resigns_ = false;
  std::optional<StoreRequest> asked_;
  absl::Time next_look_ = absl::InfinitePast();
  std::string fault_;

  std::optional<Office> office_;  // As etcd last said.
  int64_t lease_ = 0;
  Resolver* resolver_ = nullptr;  // While this worker has it.
  StoreRequest::Views unstored_;
};

}  // namespace muster::cluster
