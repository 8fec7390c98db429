#include "cluster/host/stderr_writer.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <new>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cluster/host/background_thread.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/base/mutex.h"

namespace muster::cluster {
namespace {

// Whether a write would return, even if with an error.
bool StderrHasRoom(int timeout_ms) {
  pollfd watch = {.fd = STDERR_FILENO, .events = POLLOUT, .revents = 0};
  return poll(&watch, 1, timeout_ms) != 0;
}

// Not through stdio, whose lock the program's exit would wait for.
void WriteWholeText(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
    if (written > 0) {
      text.remove_prefix(written);
    } else if (written == 0 || errno != EAGAIN || !StderrHasRoom(-1)) {
      return;
    }
  }
}

// Another process may fill a pipe between a poll and a write, and to make the
// descriptor nonblocking would change it for all of them. So a thread of its
// own does the writing.
class StderrWriter {
 public:
  // Never destroyed. A forked child starts afresh, as it lacks the thread.
  static StderrWriter& Get() {
    static StderrWriter* writer = [] {
      pthread_atfork(nullptr, nullptr, [] { new (&Get()) StderrWriter(); });
      return new StderrWriter();
    }();
    return *writer;
  }

  void Write(std::string text) {
    const MutexLock lock(mutex_);
    if (bytes_ > kMostBytes) {
      ++dropped_;
      return;
    }
    const int64_t mine = Push(std::move(text));
    if (!Start() || written_ < given_up_on_) return;
    // The process may be about to exit.
    const absl::Time start = MonotonicNow();
    while (written_ < mine) {
      changed_.Wait(mutex_, kLookPeriod);
      const absl::Duration waited = MonotonicNow() - start;
      if (waited >= (StderrHasRoom(0) ? kLongestWait : kLookPeriod)) break;
    }
    if (written_ < mine) given_up_on_ = mine;
  }

 private:
  static constexpr size_t kMostBytes = size_t{1} << 20;
  // A file has room even while its disk does not answer, so the wait is
  // bounded.
  static constexpr absl::Duration kLookPeriod = absl::Milliseconds(10);
  static constexpr absl::Duration kLongestWait = absl::Milliseconds(500);

  int64_t Push(std::string text) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    bytes_ += text.size();
    texts_.push_back(std::move(text));
    changed_.NotifyAll();
    return written_ + std::ssize(texts_);
  }

  // Past a limit on threads, the texts wait for the next try.
  bool Start() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    try {
      if (!started_) StartBackgroundThread([this] { Run(); }).detach();
      return started_ = true;
    } catch (const std::system_error&) {
      return false;
    }
  }

  [[noreturn]] void Run() {
    const MutexLock lock(mutex_);
    for (;;) {
      while (texts_.empty()) changed_.Wait(mutex_);
      const std::string& text = texts_.front();
      {
        const MutexUnlock unlock(mutex_);
        WriteWholeText(text);
      }
      bytes_ -= text.size();
      texts_.pop_front();
      ++written_;
      if (dropped_ > 0 && bytes_ <= kMostBytes) {
        Push(absl::StrCat("muster: ", std::exchange(dropped_, 0),
                          " messages were dropped, as stderr was full.\n"));
      }
      changed_.NotifyAll();
    }
  }

  Mutex mutex_;
  CondVar changed_;
  std::deque<std::string> texts_ ABSL_GUARDED_BY(mutex_);
  size_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // These count texts.
  int64_t written_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t given_up_on_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;
  bool started_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

void WriteToStderr(std::string text) {
  StderrWriter::Get().Write(std::move(text));
}

}  // namespace muster::cluster
