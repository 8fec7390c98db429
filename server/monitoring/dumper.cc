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

Dumper::Dumper(const EventLoop& loop, Worker& worker,
               StackRequests& stack_requests,
               std::function<v1::WorkerStatus()> describe,
               std::unique_ptr<DumpFile> file)
    : loop_(loop),
      worker_(worker),
      stack_requests_(stack_requests),
      describe_(std::move(describe)),
      file_(std::move(file)) {
  worker.recorder().SetFailureObserver(
      std::bind_front(&Dumper::OnFailure, this));
}

bool Dumper::Replaces(const Failure& failure) const {
  if (!last_ || !last_->broke || last_->world_key != failure.world_key)
    return true;
  return failure.broke && failure.error.message() != last_->error.message() &&
         (failure.successes != last_->successes ||
          failure.time - last_->time > kReaction);
}

void Dumper::OnFailure(const absl::Status& error, bool broke) {
  const Failure failure = {error, broke, worker_.membership().view()->group_key,
                           worker_.recorder().successes(), loop_.now()};
  if (!Replaces(failure)) return;
  v1::Dump dump;
  dump.set_version(kDumpVersion);
  dump.set_time(absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(),
                                 absl::UTCTimeZone()));
  Encode(error, *dump.mutable_error());
  dump.set_broke(broke);
  // A replica may die of a mismatch, and a reform may lead to one.
  if (last_ && (last_->broke ? !broke
                             : absl::IsUnavailable(error) &&
                                   last_->successes == failure.successes)) {
    Encode(last_->error, *dump.mutable_earlier_error());
  }
  last_ = failure;

  // The job may end before its replicas have answered.
  *dump.mutable_status() = describe_();
  stack_requests_.AddKnown(loop_.now() - kRecentStack, loop_.now(),
                           *dump.mutable_status());
  file_->Write(dump);
  v1::WorkerStatus status = std::move(*dump.mutable_status());
  stack_requests_.Add(
      std::move(status),
      [this, dump = std::move(dump),
       number = ++dumps_](v1::WorkerStatus with_stacks) mutable {
        if (number != dumps_) return;
        *dump.mutable_status() = std::move(with_stacks);
        file_->Write(std::move(dump));
      },
      loop_.now());
}

}  // namespace muster::server
