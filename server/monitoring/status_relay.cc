#include "server/monitoring/status_relay.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/base/limits.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"
#include "server/codec/wire_message.h"
#include "server/transport/dialer.h"
#include "server/worker/network.h"

namespace muster::server {
namespace {

constexpr absl::Duration kLongestRelay = absl::Seconds(30);
// Each has a connection of its own.
constexpr size_t kMostQueries = size_t{4} * cluster::kMaxWorkers;

absl::StatusOr<int> IndexOfDaemon(const cluster::ClusterSpec& spec,
                                  const std::string& task) {
  if (task == "resolver" && spec.resolver) return kResolverIndex;
  MUSTER_ASSIGN_OR_RETURN(const cluster::Task parsed,
                          cluster::Task::Parse(task));
  return spec.IndexOf(parsed);
}

}  // namespace

class StatusRelay::Query final : private Stream::Handler {
 public:
  // `answer` must outlive it.
  Query(StatusRelay& relay, int daemon, WireMessage request,
        v1::WorkerStatus::Relayed& answer)
      : loop_(relay.loop_),
        dialer_(relay.loop_, relay.credentials_,
                {.candidates = relay.locate_(daemon),
                 .method = "/muster.v1.Worker/GetStatus"}),
        request_(std::move(request)),
        answer_(answer) {}

  bool answered() const { return answer_.has_status() || answer_.code() != 0; }

  void Tick(bool overdue) {
    if (answered()) return;
    if (overdue) return OnClosed(absl::DeadlineExceededError("no reply"));
    // Many dials in one turn of the loop would hold up the heartbeats.
    constexpr absl::Duration kLongestTurn = absl::Milliseconds(20);
    if (stream_ || cluster::MonotonicNow() - loop_.now() > kLongestTurn) return;
    absl::StatusOr<Stream> stream = dialer_.Dial();
    if (!stream.ok()) return OnClosed(stream.status());
    if (!*stream) return;
    stream_ = *std::move(stream);
    stream_.SetHandler(*this);
    stream_.Write(request_);
  }

 private:
  void OnMessage(const collectives::Bytes& message) override {
    stream_ = {};
    if (!Parse(message, message.size(), *answer_.mutable_status())) {
      OnEndOfMessages();
    }
  }
  void OnClosed(const absl::Status& status) override {
    stream_ = {};
    const absl::Status error =
        status.ok() ? absl::UnknownError("it sent no status") : status;
    answer_.clear_status();
    answer_.set_code(static_cast<int>(error.code()));
    answer_.set_error(
        collectives::Printable(error.message(), collectives::kMaxReasonBytes));
  }

  const EventLoop& loop_;
  Dialer dialer_;
  const WireMessage request_;
  v1::WorkerStatus::Relayed& answer_;
  Stream stream_;
};

struct StatusRelay::PendingRequest {
  Reply reply;
  absl::Time deadline;
  v1::WorkerStatus answers;
  std::list<Query> queries;
};

StatusRelay::StatusRelay(EventLoop& loop, const cluster::ClusterSpec& spec,
                         Locate locate, const cluster::Credentials& credentials)
    : loop_(loop),
      spec_(spec),
      locate_(std::move(locate)),
      credentials_(credentials) {}

StatusRelay::~StatusRelay() = default;

void StatusRelay::Ask(const v1::StatusRequest& request, Reply reply) {
  size_t queries = request.relay_to_size();
  for (const PendingRequest& pending : pending_)
    queries += pending.queries.size();
  if (queries > kMostQueries) {
    return reply(absl::ResourceExhaustedError(absl::StrCat(
        "A daemon asks at most ", kMostQueries, " others at once.")));
  }
  std::vector<int> daemons;
  for (const std::string& task : request.relay_to()) {
    const auto index = IndexOfDaemon(spec_, task);
    if (!index.ok()) return reply(index.status());
    daemons.push_back(*index);
  }
  v1::StatusRequest onward;
  onward.set_all_recent_calls(request.all_recent_calls());
  onward.set_stacks(request.stacks());

  PendingRequest& pending = pending_.emplace_back();
  pending.reply = std::move(reply);
  pending.deadline =
      loop_.now() +
      std::min(absl::Milliseconds(request.relay_timeout_ms()), kLongestRelay);
  for (const int daemon : daemons) {
    pending.queries
        .emplace_back(*this, daemon, Serialize(onward),
                      *pending.answers.add_relayed())
        .Tick(/*overdue=*/false);
  }
}

void StatusRelay::Tick() {
  for (auto pending = pending_.begin(); pending != pending_.end();) {
    bool done = true;
    for (Query& query : pending->queries) {
      query.Tick(loop_.now() >= pending->deadline);
      done &= query.answered();
    }
    if (!done) {
      ++pending;
      continue;
    }
    pending->reply(std::move(pending->answers));
    pending = pending_.erase(pending);
  }
}

}  // namespace muster::server
