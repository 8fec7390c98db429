#include "client/python/native/call.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "client/python/native/completions.h"
#include "client/python/native/status.h"

namespace muster::python {

Call::Call(Group& group, const std::string& collective,
           const Arguments& arguments, bool waits) {
  DropEndedOrphans();
  Release([&] {
    state_->future = Start(group, collective, arguments, waits, *state_);
    if (waits) state_->future->WaitFor(absl::InfiniteDuration());
  });
}

Call::~Call() {
  if (state_ != nullptr && !state_->future->call_->done)
    Orphans().push_back(std::move(state_));
  state_.reset();
  DropReleased();
}

std::vector<std::unique_ptr<Call::State>>& Call::Orphans() {
  static auto* const orphans = new std::vector<std::unique_ptr<State>>();
  return *orphans;
}

// The more there are, the less often it looks, so that its cost for each call
// stays bounded.
void Call::DropEndedOrphans() {
  constexpr size_t kOrphansPerCall = 64;
  static size_t calls = 0;
  if (++calls * kOrphansPerCall < Orphans().size()) return;
  calls = 0;
  std::erase_if(Orphans(), [](const auto& orphan) {
    return orphan->future->call_->done.load();
  });
}

Future<Tree> Call::Start(Group& group, const std::string& collective,
                         const Arguments& arguments, bool waits, State& state) {
  using Kind = Group::Kind;
  const auto start = [&](Kind kind, const auto& options) {
    return group.Call(arguments.input,
                      {kind, waits, arguments.site, arguments.root}, options);
  };
  if (collective == "all_reduce")
    return start(Kind::kAllReduce, arguments.ForReduce());
  if (collective == "reduce")
    return start(Kind::kReduce, arguments.ForReduce());
  if (collective == "scan") return start(Kind::kScan, arguments.ForScan());
  if (collective == "all_gather")
    return start(Kind::kAllGather, arguments.ForGather(&state.sizes));
  if (collective == "gather")
    return start(Kind::kGather, arguments.ForGather(&state.sizes));
  if (collective == "scatter")
    return start(Kind::kScatter, arguments.ForScatter(nullptr));
  if (collective == "reduce_scatter")
    return start(Kind::kReduceScatter, arguments.ForScatter(nullptr));
  if (collective == "all_to_all")
    return start(Kind::kAllToAll, arguments.ForScatter(&state.sizes));
  if (collective == "check_equal")
    return start(Kind::kCheckEqual, arguments.ForCall());
  const auto [name, key, timeout] = arguments.ForCall();
  if (collective == "send")
    return start(Kind::kSend, SendOptions{arguments.tag, name, timeout});
  if (collective == "recv") {
    return start(Kind::kRecv, RecvOptions{arguments.tag, arguments.outputs,
                                          name, timeout, &state.source});
  }
  if (collective == "barrier" && arguments.problem.ok()) {
    return {group.BarrierAsync(arguments.ForCall(), arguments.site),
            Tree{Tree::List()}};
  }
  // A barrier with a bad argument takes its turn as this, which is refused too.
  return start(Kind::kBroadcast, BroadcastOptions{arguments.outputs, name, key,
                                                  timeout, arguments.hint});
}

template <client::Session::Until kUntil>
bool Call::Wait(std::optional<double> seconds) const {
  const Future<Tree>& future = *state_->future;
  return future.call_->done || WithoutGil([&] {
           return future.session_->Wait(
               *future.call_,
               seconds ? absl::Seconds(*seconds) : absl::InfiniteDuration(),
               kUntil);
         });
}

nb::object Call::Result() const {
  const Tree tree = ValueOf(state_->future->Get());
  if (tree.details == nullptr || !tree.details->has_placeholders)
    return ToPython(tree);
  const std::string& note = state_->future->call_->facts().note;
  return nb::make_tuple(ToPython(tree), nb::bytes(note.data(), note.size()));
}

void Call::Notify(int64_t token) const {
  const Future<Tree>& future = *state_->future;
  NotifyWhenDone(*future.session_, *future.call_, token);
}

void Call::Bind(nb::module_& module) {
  using enum client::Session::Until;
  nb::class_<Call>(module, "Call")
      .def("wait", &Call::Wait<kDone>, nb::arg().none())
      .def("wait_until_agreed", &Call::Wait<kAgreed>, nb::arg().none())
      .def("cancel",
           [](const Call& call) {
             Release([&] { call.state_->future->Cancel(); });
           })
      .def("notify", &Call::Notify)
      .def("check",
           [](const Call& call) {
             call.Wait<kDone>(std::nullopt);
             Check(call.state_->future->Wait());
           })
      // These three need a call that has passed that.
      .def("result", &Call::Result)
      .def_prop_ro("sizes", [](const Call& call) { return call.state_->sizes; })
      .def_prop_ro("source",
                   [](const Call& call) { return call.state_->source; });
  module.def("next_done", NextDone);
}

}  // namespace muster::python
