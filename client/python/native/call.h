// muster._native.Call: one collective call, under way or ended. Unlike a
// Future, it may be dropped at any time without a wait. It needs the GIL.

#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/python/native/arguments.h"
#include "client/session/session.h"
#include "muster/group.h"

namespace muster::python {

class Call {
 public:
  static void Bind(nb::module_& module);

  // `collective` is the name of a method of muster.Group.
  Call(Group& group, const std::string& collective, const Arguments& arguments,
       bool waits);
  Call(Call&&) = default;
  ~Call();

 private:
  // What the SDK writes to until the call ends.
  struct State {
    std::vector<int64_t> sizes;
    int source = 0;
    std::optional<Future<Tree>> future;
  };

  static Future<Tree> Start(Group& group, const std::string& collective,
                            const Arguments& arguments, bool waits,
                            State& state);
  // Those that were dropped before they ended.
  static std::vector<std::unique_ptr<State>>& Orphans();
  static void DropEndedOrphans();

  template <client::Session::Until kUntil>
  bool Wait(std::optional<double> seconds) const;
  // For a tree with placeholders, a pair of that and the source's note.
  nb::object Result() const;
  void Notify(int64_t token) const;

  std::unique_ptr<State> state_ = std::make_unique<State>();
};

}  // namespace muster::python
