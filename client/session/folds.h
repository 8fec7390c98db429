// The calls that this replica folds with the others on its host, and the areas
// through which it does.
//
// A CallTable owns it. It needs the connection's lock, and only the thread that
// reads the replies may call it.

#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/session/call.h"
#include "client/session/connection.h"
#include "muster/v1/worker.pb.h"

namespace muster::client {

class Folds {
 public:
  explicit Folds(Connection& connection);
  ~Folds();

  void OnArea(const v1::Area& area);
  // `call` is null if the replica has given it up. An error means that it
  // cannot go on.
  absl::Status Start(const v1::Fold& fold, Call* call);
  // For a call that has ended. If that is early, its group is broken, and the
  // area is given up with it.
  void Forget(const Call& call);

  Connection::Work DoSomeWork();

 private:
  class Area;
  class FoldedCall;

  void Report(const Call* finished);

  Connection& connection_;
  std::map<uint64_t, std::unique_ptr<Area>> areas_;
  // Those with calls. All members of the first wait on it, and not on another.
  std::map<uint64_t, Area*> busy_;
  absl::Time reported_;
};

}  // namespace muster::client
