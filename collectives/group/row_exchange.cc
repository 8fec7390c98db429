#include "collectives/group/row_exchange.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "collectives/base/limits.h"
#include "collectives/base/status_macros.h"
#include "collectives/group/row_tree.h"

namespace muster::collectives {
namespace {

class DirectExchange : public RowExchange {
 public:
  DirectExchange(const GroupView& view, const RollCall& roll_call,
                 Outbox& outbox, Credits credits)
      : view_(view),
        roll_call_(roll_call),
        outbox_(outbox),
        credits_(std::move(credits)) {}

  void Share(Row row) override {
    for (int worker = 0; worker < view_.num_workers(); ++worker) {
      if (worker == view_.self) continue;
      row.credit = credits_(row.instance, worker);
      outbox_.SendInGroup(view_, worker, row);
    }
  }

  absl::Status Receive(int worker, Relay /*relay*/) override {
    return view_.BlameBadFrame(worker, "relayed rows in a small group");
  }

  bool IsAbsent(int local, const StallQuery& query) const override {
    return roll_call_.IsAbsent(local, query.instance);
  }

 protected:
  const RollCall& roll_call() const { return roll_call_; }

 private:
  const GroupView& view_;
  const RollCall& roll_call_;
  Outbox& outbox_;
  const Credits credits_;
};

// The call that makes a subgroup goes straight to all even so, since it is how
// workers that have yet to make that hear of it.
class TreeExchange final : public DirectExchange {
 public:
  TreeExchange(const GroupView& view, const RollCall& roll_call, Outbox& outbox,
               Credits credits)
      : DirectExchange(view, roll_call, outbox, std::move(credits)),
        tree_(view, outbox) {}

  void Share(Row row) override {
    if (row.descriptors.front()->collective == Collective::kSubgroup)
      return DirectExchange::Share(std::move(row));
    tree_.Add(row);
  }

  absl::Status Receive(int worker, Relay relay) override {
    return tree_.Receive(worker, std::move(relay));
  }

  absl::Status Deliver(Sink sink) override {
    while (const std::optional<JoinedRows> table = tree_.TakeTable()) {
      ++relayed_;
      if (table->instance.key) {
        if (keyed_.size() == kMaxCallsInFlight) keyed_.pop_front();
        keyed_.emplace_back(relayed_, *table->instance.key);
      }
      MUSTER_RETURN_IF_ERROR(tree_.Split(*table, sink));
    }
    return absl::OkStatus();
  }

  bool Flush() override { return tree_.Flush(); }
  int64_t relayed() const override { return relayed_; }

  // The asker waits in the key's oldest call that has no table there.
  bool IsAbsent(int local, const StallQuery& query) const override {
    const std::optional<int64_t>& key = query.instance.key;
    if (!key) return DirectExchange::IsAbsent(local, query);
    const auto is_on_its_way = [&](const auto& table) {
      return table.first > query.relayed && table.second == *key;
    };
    return !roll_call().IsInOldest(local, *key) &&
           std::ranges::none_of(keyed_, is_on_its_way);
  }

 private:
  RowTree tree_;
  int64_t relayed_ = 0;
  // The latest tables that had a key: their numbers among all, and that.
  std::deque<std::pair<int64_t, int64_t>> keyed_;
};

}  // namespace

std::unique_ptr<RowExchange> RowExchange::For(const GroupView& view,
                                              const RollCall& roll_call,
                                              Outbox& outbox, Credits credits) {
  if (view.num_workers() <= view.fan_out) {
    return std::make_unique<DirectExchange>(view, roll_call, outbox,
                                            std::move(credits));
  }
  return std::make_unique<TreeExchange>(view, roll_call, outbox,
                                        std::move(credits));
}

}  // namespace muster::collectives
