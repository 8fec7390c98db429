#include "client/session/stack_responder.h"

#include <atomic>
#include <system_error>
#include <utility>

#include "cluster/host/background_thread.h"
#include "collectives/base/mutex.h"

namespace muster::client {
namespace {

std::atomic<FrameReader> frame_reader = nullptr;

}  // namespace

void SetFrameReader(FrameReader reader) { frame_reader = reader; }

// Its lock comes before the connection's.
struct StackResponder::Shared {
  Mutex mutex;
  StackResponder* responder ABSL_GUARDED_BY(mutex) = nullptr;
};

StackResponder::StackResponder(Connection& connection, const CallTable& calls)
    : connection_(connection),
      calls_(calls),
      shared_(std::make_shared<Shared>()) {
  const MutexLock lock(shared_->mutex);
  shared_->responder = this;
}

StackResponder::~StackResponder() {
  const MutexLock lock(shared_->mutex);
  shared_->responder = nullptr;
}

bool StackResponder::ShowsAnother(pthread_t thread) const {
  return frame_reader != nullptr && thread != thread_;
}

void StackResponder::OnQuery() {
  const FrameReader reader = frame_reader;
  const auto read = [shared = shared_, reader, thread = thread_] {
    v1::Stack frames;
    frames.set_state(v1::Stack::FRAMES);
    reader(thread, frames);
    const MutexLock lock(shared->mutex);
    if (shared->responder == nullptr) return;
    const MutexLock connection_lock(shared->responder->connection_.mutex);
    shared->responder->reading_ = false;
    shared->responder->Answer(std::move(frames));
  };
  if (reader != nullptr && !std::exchange(reading_, true)) {
    try {
      cluster::StartBackgroundThread(read).detach();
    } catch (const std::system_error&) {
      reading_ = false;  // The answer lacks its frames.
    }
  }
  v1::Stack stack;
  stack.set_state(reading_ ? v1::Stack::HOLDS_GIL : v1::Stack::NO_FRAMES);
  Answer(std::move(stack));
}

void StackResponder::Answer(v1::Stack stack) {
  connection_.mutex.AssertHeld();
  v1::Request request;
  v1::StackAnswer& answer = *request.mutable_stack_answer();
  *answer.mutable_stack() = std::move(stack);
  for (const uint64_t id : calls_.Awaited()) answer.add_awaited_calls(id);
  connection_.Send(request);
}

}  // namespace muster::client
