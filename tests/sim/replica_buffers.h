// One call of a simulated replica, as its daemon sees it. What the replica does
// in return takes time. Only replica.cc includes it.

#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "collectives/engine/call_buffers.h"
#include "muster/error.h"
#include "tests/sim/folding.h"
#include "tests/sim/replica.h"

namespace muster::sim {

class Replica::CallBuffers final
    : public FoldingBuffers,
      public std::enable_shared_from_this<Replica::CallBuffers> {
 public:
  using Buffer = collectives::Buffer;
  using Bytes = collectives::Bytes;
  using Collective = collectives::Collective;
  using Layout = collectives::Layout;
  using Outcome = collectives::Outcome;

  CallBuffers(Replica& replica, Operation operation)
      : replica_(replica),
        operation_(std::move(operation)),
        receipt_{.pid = replica.pid_,
                 .rank = replica.RankIn(operation_.subgroup),
                 .group_key = replica.place_->view->group_key,
                 .step = replica.committed_,
                 .point_to_point = operation_.collective == Collective::kSend,
                 .members = replica.MembersOf(operation_.subgroup),
                 .in_subgroup = operation_.subgroup.has_value()},
        input_(ToBytes(operation_.InputOf(receipt_.rank))) {
    if (operation_.collective != Collective::kSubgroup) {
      if (operation_.subgroup) group_ = replica.keys_.at(*operation_.subgroup);
      return;
    }
    const Subgroup& made = replica.script_.subgroups[*operation_.subgroup];
    receipt_.members = replica.MembersOf(made.parent);
    dissenter_ = made.dissenter;
  }

  Receipt& receipt() { return receipt_; }
  const Bytes& whole_input() const { return input_; }

  void Answer(const Outcome& outcome, const Bytes& output) override {
    Enter(State::kWaiting, State::kEnded);
    if (is_commit()) {
      replica_.audit_.OnVerdict(receipt_, outcome.verdict);
      return Tell(outcome.verdict, outcome.verdict ? "true" : "false");
    }
    output_ = ToValues(output);
    Succeed();
  }

  void Begin(const Outcome& outcome) override {
    Enter(State::kWaiting, State::kMoving);
    if (operation_.check_only) {
      replica_.audit_.OnResult(receipt_, operation_, {});
      return InReplica([this] { Launch(); });
    }
    output_.resize(collectives::BytesOf(outcome.outputs) / sizeof(uint32_t));
    if (overwrites_input()) output_ = ToValues(input_);
  }

  Mapped mapped() const override {
    if (state_ != State::kMoving) OutOfTurn();
    if (!in_shared_memory()) return {};
    was_mapped_ = true;
    return {{input_space(), static_cast<size_t>(input_.size())},
            output_space()};
  }

  PendingInput ReadInput(const Layout& input) override {
    Enter(State::kMoving, State::kMoving);
    was_piped_ = true;
    auto pending = std::make_shared<std::optional<Bytes>>();
    const Bytes bytes = input.Extract(input_);
    if (in_shared_memory()) {
      *pending = bytes;
    } else {
      replica_.Owe([pending, staged = bytes.Copy()] { *pending = staged; });
    }
    return pending;
  }

  Buffer Reserve(const Layout& output) override {
    return Buffer::Allocate(output.size());
  }

  std::optional<Buffer> Reclaim(const Bytes& input) override {
    if (in_shared_memory()) return std::nullopt;
    return Buffer{const_cast<std::byte*>(input.data()), input.size(),
                  input.owner()};
  }

  void WriteOutput(const Layout& output, const Bytes& bytes) override {
    Enter(State::kMoving, State::kMoving);
    was_piped_ = true;
    const auto size = static_cast<int64_t>(output_.size() * sizeof(uint32_t));
    for (const collectives::Region& region : output.regions()) {
      if (region.FitsIn(size)) continue;
      return replica_.audit_.Violate("Wrong result: delivered out of bounds");
    }
    output.Spread(bytes, output_space());
    if (!in_shared_memory()) replica_.Owe([] {});
  }

  bool Backlogged() const override { return replica_.owed_ > kMostBacklog; }
  bool Stalled(absl::Time now) const override {
    return (replica_.owed_ > 0 && now - replica_.last_answer_ > kStall) ||
           Silence(now) > kStall;
  }
  bool CanFold() const override { return replica_.scenario_.replicas_fold; }

  bool Overdue() const override { return overdue_; }
  collectives::Progress progress() const override { return progress_; }

  void Finish() override {
    Enter(State::kMoving, State::kEnded);
    if (operation_.check_only) {
      if (progress_ != collectives::Progress::kFinished) OutOfTurn();
      replica_.audit_.Count(&Tally::finished_checks);
      return Tell(true, "finished");
    }
    if (is_in_place()) replica_.audit_.Count(&Tally::in_place);
    if (was_folding()) replica_.audit_.Count(&Tally::folded);
    Succeed();
  }

  void Fail(const absl::Status& error) override {
    Enter(state_ == State::kMoving ? state_ : State::kWaiting, State::kEnded);
    if (!replica_.process_.alive) return;
    if (operation_.collective == Collective::kSubgroup &&
        absl::IsInvalidArgument(error)) {
      replica_.audit_.OnRefusal(receipt_, dissenter_, error);
      replica_.timeline_.Soon(
          &replica_.process_,
          [&replica = replica_, made = *operation_.subgroup] {
            --replica.in_flight_;
            replica.Open(made, /*first_attempt=*/false);
          });
      return;
    }
    if (is_in_place()) replica_.audit_.Count(&Tally::in_place_failures);
    if (was_folding()) replica_.audit_.Count(&Tally::fold_failures);
    receipt_.held_up = operation_.check_only &&
                       (replica_.process_.freezes > 0 ||
                        replica_.process_.thawed > receipt_.submitted);
    if (replica_.scenario_.evictions && absl::IsDeadlineExceeded(error) &&
        !receipt_.in_subgroup) {
      replica_.to_evict_ = RanksAtFault(error);
      std::erase(replica_.to_evict_, receipt_.rank);
    }
    replica_.told_of_loss_ |= absl::IsUnavailable(error);
    replica_.audit_.OnError(receipt_, operation_, error);
    Tell(absl::IsInvalidArgument(error), error.message());
  }

  void Warn(absl::string_view /*message*/) override {}

 private:
  static constexpr int kMostBacklog = 6;
  static constexpr absl::Duration kStall = absl::Seconds(1);

  enum class State : uint8_t { kWaiting, kMoving, kEnded };

  bool is_commit() const {
    return operation_.collective == Collective::kCommit;
  }
  bool in_shared_memory() const {
    return operation_.salt % 3 == 0 ||
           Mix(operation_.salt, replica_.pid_) % 2 == 0;
  }
  bool overwrites_input() const {
    return operation_.collective == Collective::kAllReduce &&
           operation_.salt % 2 == 0;
  }
  bool is_in_place() const {
    return was_mapped_ && !was_piped_ && operation_.salt % 3 == 0;
  }
  Folder folder() const override {
    return {replica_.timeline_, replica_.process_,
            std::bind_front(&Replica::Request, &replica_)};
  }
  const std::byte* input_space() const override {
    return overwrites_input() ? output_space() : input_.data();
  }
  std::byte* output_space() const override {
    return reinterpret_cast<std::byte*>(output_.data());
  }
  bool in_one_piece() const override { return replica_.pid_ % 3 != 0; }

  void Enter(State expected, State next) {
    if (std::exchange(state_, next) != expected) OutOfTurn();
  }
  void OutOfTurn() const {
    replica_.audit_.Violate("Broken protocol: a port was called out of turn");
  }

  // Runs it in the replica, unless the call has ended by then.
  void InReplica(Action action, absl::Duration delay = {}) {
    replica_.timeline_.After(
        delay + replica_.timeline_.random().UpTo(replica_.scenario_.latency),
        &replica_.process_, [self = shared_from_this(), action] {
          if (self->state_ == State::kMoving) action();
        });
  }
  void InDaemon(Action action) {
    replica_.Request([self = shared_from_this(), action] { action(); });
  }

  Delegates::Call delegated() const {
    return {receipt_.group_key, operation_.salt};
  }
  void Launch() {
    replica_.audit_.delegates().Launch(delegated());
    InDaemon([this] { progress_ = collectives::Progress::kLaunched; });
    AwaitKernel(absl::Milliseconds(1));
  }
  // It ends once all its ranks have launched it.
  void AwaitKernel(absl::Duration pause) {
    const size_t ranks = receipt_.point_to_point ? 2
                         : receipt_.members.empty()
                             ? replica_.place_->view->members.size()
                             : receipt_.members.size();
    if (std::cmp_equal(replica_.audit_.delegates().launches(delegated()),
                       ranks)) {
      return InDaemon([this] {
        progress_ = collectives::Progress::kFinished;
        if (const auto member =
                replica_.job().FindMember(replica_.device_, group_))
          member->group.OnFinished(member->rank, *this,
                                   replica_.timeline_.now());
      });
    }
    if (replica_.timeline_.now() - receipt_.submitted >= kCallTimeout) {
      replica_.audit_.Count(&Tally::overdue_checks);
      return InDaemon([this] { overdue_ = true; });
    }
    InReplica(
        [this, pause] { AwaitKernel(std::min(2 * pause, server::kTick)); },
        pause);
  }

  void Succeed() {
    replica_.audit_.OnResult(receipt_, operation_, output_);
    Tell(true, "ok");
  }

  void Tell(bool ok, absl::string_view text) {
    replica_.timeline_.Trace("r", replica_.pid_, " ends ",
                             TraitsOf(operation_.collective).name, ": ", text);
    replica_.timeline_.Soon(&replica_.process_,
                            [&replica = replica_, operation = operation_, ok] {
                              replica.OnCallEnded(operation, ok);
                            });
  }

  Replica& replica_;
  const Operation operation_;
  Receipt receipt_;
  State state_ = State::kWaiting;
  Bytes input_;
  mutable Values output_;
  std::optional<int> dissenter_;  // Of the subgroup that it makes.
  mutable bool was_mapped_ = false;
  bool was_piped_ = false;
  uint64_t group_ = 0;
  collectives::Progress progress_ = collectives::Progress::kNone;
  bool overdue_ = false;
};

}  // namespace muster::sim
