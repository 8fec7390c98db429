// The result of a call that may still be running.
//
// The call's inputs and outputs belong to muster until it ends. So a future's
// destructor waits for that, as one from std::async does; Cancel first if that
// could be long. One that an exception destroys cancels by itself. A future is
// thread-compatible, but Cancel, done and progress may be called while another
// thread waits.

#pragma once

#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "muster/nest.h"

namespace muster {

namespace client {
class Call;
class Session;
}  // namespace client
namespace python {
class Call;
}  // namespace python

// What all futures can do, whatever they yield.
class AnyFuture {
 public:
  AnyFuture(AnyFuture&&) noexcept = default;
  AnyFuture& operator=(AnyFuture&& other) noexcept;
  ~AnyFuture();

  // Waits until the call ends, and returns its status.
  absl::Status Wait() const;
  // Waits at most `duration`, and returns whether the call has ended.
  bool WaitFor(absl::Duration duration) const;
  bool done() const { return WaitFor(absl::ZeroDuration()); }

  // Unless the call has ended, breaks the group with CANCELLED.
  void Cancel() const;

  // The share of the output that has arrived, from 0 to 1. A call that works
  // in place on memory from Group::Empty reports only those two.
  double progress() const;

  // Waits until an AllReduce or an AllGather ends, and returns the ranks that
  // set `vote` in it, or none if it has failed.
  std::vector<int> voters() const;

 protected:
  AnyFuture(std::shared_ptr<client::Session> session,
            std::shared_ptr<client::Call> call)
      : session_(std::move(session)), call_(std::move(call)) {}

  // These need a call that has succeeded.
  internal::Results results() const;

 private:
  friend class Group;
  friend class python::Call;

  std::shared_ptr<client::Session> session_;
  std::shared_ptr<client::Call> call_;
  int exceptions_ = std::uncaught_exceptions();
};

template <typename T>
class [[nodiscard]] Future : public AnyFuture {
 public:
  // Waits until the call ends. It may be called more than once.
  absl::StatusOr<T> Get() const {
    if (absl::Status status = Wait(); !status.ok()) return status;
    T result = blank_;
    internal::Results source = results();
    internal::Nest<T>::Fill(source, result);
    return result;
  }

 private:
  friend class Group;
  friend class python::Call;

  Future(AnyFuture future, T blank)
      : AnyFuture(std::move(future)), blank_(std::move(blank)) {}

  T blank_;  // The result's structure, without its tensors.
};

}  // namespace muster
