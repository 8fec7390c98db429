#include "muster/future.h"

#include <numeric>

#include "client/session/call.h"
#include "client/session/session.h"

namespace muster {

AnyFuture& AnyFuture::operator=(AnyFuture&& other) noexcept {
  const AnyFuture old(std::exchange(session_, std::move(other.session_)),
                      std::exchange(call_, std::move(other.call_)));
  return *this;
}

AnyFuture::~AnyFuture() {
  if (call_ == nullptr) return;
  if (std::uncaught_exceptions() > exceptions_) Cancel();
  WaitFor(absl::InfiniteDuration());
}

absl::Status AnyFuture::Wait() const {
  WaitFor(absl::InfiniteDuration());
  return call_->done ? call_->status : session_->CheckProcess();
}

bool AnyFuture::WaitFor(absl::Duration duration) const {
  return session_->Wait(*call_, duration);
}

void AnyFuture::Cancel() const { session_->Cancel(*call_); }

std::vector<int> AnyFuture::voters() const {
  if (!Wait().ok()) return {};
  if (!call_->facts().verdict) return call_->facts().voters;
  std::vector<int> all(call_->group_size);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

double AnyFuture::progress() const { return call_->progress(); }

internal::Results AnyFuture::results() const { return call_->results(); }

}  // namespace muster
