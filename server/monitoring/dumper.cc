#include "server/monitoring/dumper.h"

#include <utility>

#include "absl/time/clock.h"
#include "server/codec/call_codec.h"

namespace muster::server {
namespace {

constexpr int kDumpVersion = 1;
// A stack that a timeout has just asked for shows the program before the error.
constexpr absl::Duration kRecentStack = absl::Seconds(1);
// For this long after a break, a program that has completed no call since is
// taken to be reacting to it.
constexpr absl::Duration kReaction = absl::Minutes(1);

}  // namespace

Dumper::Dumper(const EventLoop& loop, Node& node, StackRequests& stack_requests,
               std::function<v1::WorkerStatus(const Job&)> describe,
               std::unique_ptr<DumpFile> file)
    : loop_(loop),
      node_(node),
      stack_requests_(stack_requests),
      describe_(std::move(describe)),
      file_(std::move(file)) {
  node.AddObserver(*this);
}

void Dumper::OnJobBegins(Job& job) {
  job.recorder().SetFailureObserver(std::bind_front(
      &Dumper::OnFailure, this, std::cref(job), std::make_shared<Dumps>()));
}

bool Dumper::Replaces(const Failure& failure,
                      const std::optional<Failure>& last) {
  if (!last || !last->broke || last->world_key != failure.world_key)
    return true;
  return failure.broke && failure.error.message() != last->error.message() &&
         (failure.successes != last->successes ||
          failure.time - last->time > kReaction);
}

void Dumper::OnFailure(const Job& job, const std::shared_ptr<Dumps>& dumps,
                       const absl::Status& error, bool broke) {
  std::optional<Failure>& last = dumps->last;
  const Failure failure = {error, broke, job.membership().view()->group_key,
                           job.recorder().successes(), loop_.now()};
  if (!Replaces(failure, last)) return;
  v1::Dump dump;
  dump.set_version(kDumpVersion);
  dump.set_time(absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(),
                                 absl::UTCTimeZone()));
  Encode(error, *dump.mutable_error());
  dump.set_broke(broke);
  // A replica may die of a mismatch, and a reform may lead to one.
  if (last && (last->broke ? !broke
                           : absl::IsUnavailable(error) &&
                                 last->successes == failure.successes)) {
    Encode(last->error, *dump.mutable_earlier_error());
  }
  last = failure;

  // The job may end before its replicas have answered.
  *dump.mutable_status() = describe_(job);
  stack_requests_.AddKnown(loop_.now() - kRecentStack, loop_.now(),
                           *dump.mutable_status());
  file_->Write(job.name(), dump);
  v1::WorkerStatus status = std::move(*dump.mutable_status());
  stack_requests_.Add(
      std::move(status),
      [this, dump = std::move(dump), name = job.name(), dumps,
       number = ++dumps->count](v1::WorkerStatus with_stacks) mutable {
        if (number != dumps->count) return;
        *dump.mutable_status() = std::move(with_stacks);
        file_->Write(name, std::move(dump));
      },
      loop_.now());
}

}  // namespace muster::server
