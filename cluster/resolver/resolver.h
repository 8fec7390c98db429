// The resolver: the one place where each job's next epoch is decided.
//
// Its state is soft. All that it knows comes from the workers' reports, so one
// that restarts catches up from them. With a Store it need not wait for those
// that are dead. It is a state machine: events and the time come in as
// arguments, and it speaks through an Outbox. One thread calls it.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "cluster/resolver/census.h"
#include "cluster/resolver/job_resolver.h"
#include "cluster/resolver/store.h"
#include "cluster/resolver/view.h"
#include "cluster/spec/spec.h"

namespace muster::cluster {

class Resolver final : private JobResolver::Host {
 public:
  // No method blocks or calls back into the resolver.
  class Outbox {
   public:
    virtual ~Outbox() = default;
    virtual void Announce(int worker, Announcement news) = 0;
    virtual void Disconnect(int worker) = 0;
  };

  // Keeps each job's newest view for the next resolver.
  class Store {
   public:
    virtual ~Store() = default;
    // OnStored follows, later, unless the view is null, which deletes it.
    virtual void Put(const std::string& job,
                     std::shared_ptr<const View> view) = 0;
  };

  // `incarnation` is the time of its start in microseconds, so that its runs
  // are numbered after every earlier resolver's.
  Resolver(ClusterSpec spec, uint64_t incarnation, Outbox& outbox);

  // Call it first, or never. `stored` is what that holds, and has passed
  // Validate. `store` must outlive this.
  void UseStore(Store& store, const StoreRequest::Views& stored);
  void OnStored(const std::shared_ptr<const View>& view, absl::Time now);
  // Nothing is granted while it is not empty.
  void SetStoreFault(const std::string& fault);

  // The report has passed Validate.
  void OnReport(int worker, Report report, absl::Time now);
  void OnDisconnect(int worker, absl::Time now);
  // Call it about every 50 ms.
  void Tick(absl::Time now);

  const Census& census() const { return census_; }
  // Those with a name that it knows of.
  int jobs() const { return static_cast<int>(jobs_.size()) - 1; }

 private:
  using Names = std::set<std::string>;

  void Announce(int worker, Announcement news) override;
  bool StoreFirst(const std::shared_ptr<const View>& view) override;
  uint64_t NextRun() override { return ++last_run_; }
  uint64_t NextGroupKey() override;
  bool MayTurnAway() override;

  void Welcome(int worker, const Report& report);
  JobResolver& FindOrAdd(const std::string& name);
  Names AllNames() const;
  void Decide(const Names& names, absl::Time now);
  void SendStatus(int worker);

  Census census_;
  const uint64_t incarnation_;
  Outbox& outbox_;
  Store* store_ = nullptr;
  // The one without a name is always there.
  std::map<std::string, JobResolver> jobs_;
  uint64_t last_run_;
  uint64_t grants_ = 0;
  absl::Duration last_turned_away_ = -absl::InfiniteDuration();
  // By worker.
  std::vector<absl::Time> next_status_;
};

}  // namespace muster::cluster
