#include "tests/sim/replica.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/port.h"
#include "collectives/roll_call.h"

namespace muster::sim {
namespace {

using collectives::Buffer;
using collectives::Bytes;
using collectives::Collective;
using collectives::Layout;
using collectives::Outcome;

// Failed steps and reforms, after which a replica gives up.
constexpr int kMostSetbacks = 4;
constexpr int kMostWelcomes = 2;
constexpr int kMostBacklog = 6;
constexpr absl::Duration kStall = absl::Seconds(1);

}  // namespace

// The daemon calls it. What the replica does in return takes time.
class Replica::Port final : public collectives::Port {
 public:
  Port(Replica& replica, Operation operation)
      : replica_(replica),
        operation_(std::move(operation)),
        receipt_{replica.pid_, replica.place_->rank,
                 replica.place_->view->group_key, replica.committed_,
                 operation_.collective == Collective::kSend},
        input_(ToBytes(operation_.InputOf(replica.place_->rank))) {}

  Receipt& receipt() { return receipt_; }
  const Bytes& input() const { return input_; }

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
    output_.resize(collectives::BytesOf(outcome.outputs) / sizeof(uint32_t));
  }

  Fetched Fetch(const Layout& input) override {
    Enter(State::kMoving, State::kMoving);
    auto fetched = std::make_shared<std::optional<Bytes>>();
    const Bytes bytes = input.Extract(input_);
    if (in_shared_memory()) {
      *fetched = bytes;
    } else {
      replica_.Owe([fetched, staged = bytes.Copy()] { *fetched = staged; });
    }
    return fetched;
  }

  Buffer Reserve(const Layout& output) override {
    return Buffer::Allocate(output.size());
  }

  std::optional<Buffer> Reclaim(const Bytes& fetched) override {
    if (in_shared_memory()) return std::nullopt;
    return Buffer{const_cast<std::byte*>(fetched.data()), fetched.size(),
                  fetched.owner()};
  }

  void Deliver(const Layout& output, const Bytes& bytes) override {
    Enter(State::kMoving, State::kMoving);
    const auto size = static_cast<int64_t>(output_.size() * sizeof(uint32_t));
    for (const collectives::Region& region : output.regions()) {
      if (region.FitsIn(size)) continue;
      return replica_.audit_.Violate("Wrong result: delivered out of bounds");
    }
    output.Spread(bytes, output_bytes());
    if (!in_shared_memory()) replica_.Owe([] {});
  }

  bool Backlogged() const override { return replica_.owed_ > kMostBacklog; }
  bool Stalled(absl::Time now) const override {
    return replica_.owed_ > 0 && now - replica_.last_answer_ > kStall;
  }

  void Finish() override {
    Enter(State::kMoving, State::kEnded);
    Succeed();
  }

  void Fail(const absl::Status& error) override {
    Enter(state_ == State::kMoving ? state_ : State::kWaiting, State::kEnded);
    if (!replica_.process_.alive) return;
    replica_.audit_.OnError(receipt_, operation_, error);
    Tell(absl::IsInvalidArgument(error), error.message());
  }

  void Warn(absl::string_view /*message*/) override {}

 private:
  enum class State : uint8_t { kWaiting, kMoving, kEnded };

  bool is_commit() const {
    return operation_.collective == Collective::kCommit;
  }
  bool in_shared_memory() const {
    return Mix(operation_.salt, replica_.pid_) % 2 == 0;
  }
  std::byte* output_bytes() {
    return reinterpret_cast<std::byte*>(output_.data());
  }

  void Enter(State expected, State next) {
    if (std::exchange(state_, next) == expected) return;
    replica_.audit_.Violate("Broken protocol: a port was called out of turn");
  }

  void Succeed() {
    replica_.audit_.OnResult(receipt_, operation_, output_);
    Tell(true, "ok");
  }

  void Tell(bool ok, absl::string_view text) {
    replica_.timeline_.Trace("r", replica_.pid_, " ends ",
                             TraitsOf(operation_.collective).name, ": ", text);
    replica_.timeline_.Soon(&replica_.process_,
                            [&replica = replica_, commit = is_commit(), ok] {
                              replica.OnCallEnded(commit, ok);
                            });
  }

  Replica& replica_;
  const Operation operation_;
  Receipt receipt_;
  State state_ = State::kWaiting;
  Bytes input_;
  Values output_;
};

Replica::Replica(const Scenario& scenario, Timeline& timeline, Audit& audit,
                 Daemon& daemon, int device, Action on_left)
    : scenario_(scenario),
      timeline_(timeline),
      audit_(audit),
      daemon_(daemon),
      device_(device),
      pid_(audit.OnStart(daemon.host(), daemon.process())),
      on_left_(std::move(on_left)) {
  Request([this] {
    asked_ = timeline_.now();
    timeline_.Trace("r", pid_, " attaches at h", daemon_.host(), ".", device_);
    audit_.ExpectOk(daemon_.worker()
                        .Attach({.device = absl::StrCat("cpu:", device_),
                                 .pid = pid_,
                                 .timeout = kJoinTimeout},
                                *this, asked_)
                        .status());
  });
}

void Replica::Request(Action action) {
  requests_.push_back(std::move(action));
  timeline_.Soon(&daemon_.process(), [this] {
    const Action next = std::move(requests_.front());
    requests_.pop_front();
    next();
    daemon_.Wake();
  });
}

void Replica::Owe(Action answer) {
  if (owed_++ == 0) last_answer_ = timeline_.now();
  timeline_.Soon(&process_, [this, answer = std::move(answer)] {
    Request([this, answer] {
      answer();
      --owed_;
      last_answer_ = timeline_.now();
    });
  });
}

void Replica::OnJoined(const absl::StatusOr<server::Admission>& admission) {
  audit_.OnJoined(pid_, asked_, admission);
  if (!admission.ok()) {
    timeline_.Trace("r", pid_, " cannot join: ", admission.status().message());
    timeline_.Soon(&process_, [this] {
      setbacks_ += place_ ? 2 : kMostSetbacks;
      Reform();
    });
    return;
  }
  timeline_.Trace("r", pid_, " is rank ", admission->rank, " of ",
                  admission->view->members.size(), " in epoch ",
                  admission->view->epoch, " at step ",
                  admission->view->committed);
  timeline_.Soon(&process_, [this, place = *admission] {
    place_ = place;
    committed_ = place.view->committed;
    BeginStep();
  });
}

void Replica::Reform() {
  if (setbacks_ >= kMostSetbacks) {
    audit_.Suspect(pid_);
    return Leave();
  }
  Request([this] {
    asked_ = timeline_.now();
    timeline_.Trace("r", pid_, " reforms");
    daemon_.worker().Reform(device_, scenario_.min_size, kJoinTimeout, asked_);
  });
}

void Replica::BeginStep() {
  if (committed_ >= scenario_.steps) {
    audit_.OnJobDone();
    return Leave();
  }
  const cluster::View& view = *place_->view;
  script_ =
      scenario_.script
          ? *scenario_.script
          : RandomScript(Mix(Mix(scenario_.seed, view.group_key), committed_),
                         static_cast<int>(view.members.size()),
                         scenario_.most_length);
  std::erase_if(script_.operations, [this](const Operation& operation) {
    return !operation.Concerns(place_->rank);
  });
  step_ok_ = true;
  timeline_.After(timeline_.random().UpTo(scenario_.pause), &process_,
                  [this] { Proceed(); });
}

void Replica::Proceed() {
  std::vector<Operation>& left = script_.operations;
  if (left.empty() || !step_ok_) return Submit(script_.commit);
  do {
    const std::optional<int64_t> key =
        left[script_.at_once ? timeline_.random().Below(left.size()) : 0].key;
    const auto next = std::find_if(
        left.begin(), left.end(),
        [&](const Operation& operation) { return operation.key == key; });
    Submit(*next);
    left.erase(next);
  } while (script_.at_once && !left.empty());
}

void Replica::Submit(const Operation& operation) {
  ++in_flight_;
  auto port = std::make_shared<Port>(*this, operation);
  collectives::Submission submission;
  submission.descriptor = operation.DescriptorOf(place_->rank);
  submission.key = operation.key;
  submission.timeout = kCallTimeout;
  submission.port = port;
  if (scenario_.script || !timeline_.random().OneIn(8)) {
    submission.input = port->input();
  }
  Request([this, port, submission]() mutable {
    collectives::Descriptor& descriptor = submission.descriptor;
    timeline_.Trace("r", pid_, " calls ", descriptor.traits().name);
    audit_.OnSubmit(port->receipt());
    if (descriptor.collective == Collective::kCommit) {
      const bool joiners = daemon_.worker().membership().standing().joiners > 0;
      descriptor.vote &= step_ok_ && !(joiners && ++welcomes_ <= kMostWelcomes);
      audit_.OnVote(port->receipt(), descriptor.vote);
    }
    daemon_.worker().Submit(device_, std::move(submission), timeline_.now());
  });
}

void Replica::OnCallEnded(bool is_commit, bool ok) {
  --in_flight_;
  if (!is_commit) {
    step_ok_ &= ok;
    if (in_flight_ == 0) Proceed();
  } else if (ok) {
    ++committed_;
    BeginStep();
  } else {
    // Two workers that are cut off from each other alone fail epoch after
    // epoch.
    if (!step_ok_ && !audit_.AwaitsRepair()) ++setbacks_;
    Reform();
  }
}

void Replica::Leave() {
  process_.alive = false;
  Request([this] {
    timeline_.Trace("r", pid_, " leaves");
    daemon_.worker().Detach(device_, "left", timeline_.now());
    left_ = true;
    on_left_();
  });
}

void Replica::Abort() {
  Request(
      [this] { daemon_.worker().Abort(device_, 0, "fault", timeline_.now()); });
}

void Replica::Crash() {
  process_.alive = false;
  Request(
      [this] { daemon_.worker().Detach(device_, "died", timeline_.now()); });
}

}  // namespace muster::sim
