#include "client/python/native/completions.h"

#include <pthread.h>

#include <deque>

#include "client/python/native/gil.h"
#include "collectives/base/mutex.h"

namespace muster::python {
namespace {

class Completions {
 public:
  // Never destroyed, as threads wait in it for good.
  static Completions& Get() {
    static Completions* instance = [] {
      pthread_atfork(nullptr, nullptr, [] { new (&Get()) Completions(); });
      return new Completions();
    }();
    return *instance;
  }

  void Push(int64_t token) {
    const MutexLock lock(mutex_);
    tokens_.push_back(token);
    pushed_.NotifyOne();
  }

  int64_t Pop() {
    const MutexLock lock(mutex_);
    while (tokens_.empty()) pushed_.Wait(mutex_);
    const int64_t token = tokens_.front();
    tokens_.pop_front();
    return token;
  }

 private:
  Mutex mutex_;
  CondVar pushed_;
  std::deque<int64_t> tokens_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

void NotifyWhenDone(client::Session& session, client::Call& call,
                    int64_t token) {
  Completions& completions = Completions::Get();
  Release([&] {
    session.WhenDone(call, [&completions, token] { completions.Push(token); });
  });
}

int64_t NextDone() {
  Completions& completions = Completions::Get();
  return WithoutGil([&] { return completions.Pop(); });
}

}  // namespace muster::python
