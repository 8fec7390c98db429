// muster._native.Checker and Check: calls that the daemons only check, and the
// watch on their group. The PyTorch backend's delegates need them.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/python/native/bindings.h"
#include "client/python/native/completions.h"
#include "client/python/native/frames.h"
#include "client/python/native/status.h"
#include "client/session/session.h"
#include "cluster/host/background_thread.h"
#include "cluster/host/stderr_writer.h"
#include "cluster/spec/stall_clock.h"

namespace muster::python {
namespace {

// Dtypes, by their codes, and shapes.
using SpecList = std::vector<std::pair<int, std::vector<int64_t>>>;

// Whether the program has been given an unfinished result, outside any block
// that would discard it.
std::atomic<bool> is_exposed = false;

void AddSpecList(const SpecList& specs,
                 google::protobuf::RepeatedPtrField<v1::TensorSpec>& messages) {
  for (const auto& [dtype, shape] : specs) {
    client::AddSpec(static_cast<DType>(dtype), {shape.begin(), shape.end()},
                    messages);
  }
}

void SetField(std::string_view field, nb::handle value,
              client::CallSpec& spec) {
  v1::Descriptor& descriptor = spec.descriptor;
  if (field == "op") {
    descriptor.set_op(static_cast<v1::ReduceOp>(
        ValueOf(ParseReduceOp(nb::cast<std::string>(value)))));
  } else if (field == "root") {
    descriptor.set_root(nb::cast<int>(value));
  } else if (field == "tag") {
    descriptor.set_tag(nb::cast<int64_t>(value));
  } else if (field == "strict") {
    descriptor.set_strict(nb::cast<bool>(value));
  } else if (field == "structure") {
    descriptor.set_structure(nb::cast<std::string>(value));
  } else if (field == "outputs") {
    AddSpecList(nb::cast<SpecList>(value), *descriptor.mutable_outputs());
  } else if (field == "splits" || field == "receive_splits") {
    const auto splits = nb::cast<std::vector<int64_t>>(value);
    (field == "splits" ? descriptor.mutable_splits()
                       : descriptor.mutable_receive_splits())
        ->Add(splits.begin(), splits.end());
  } else if (field == "refusal") {
    spec.refusal = absl::InvalidArgumentError(nb::cast<std::string>(value));
  } else {
    throw nb::key_error(std::string(field).c_str());
  }
}

// Python's watchdog needs the GIL, and a program that waits for a stream may
// hold that until the peers abort, and then read garbage.
void EndProcessUnless(std::shared_ptr<const std::atomic<bool>> noticed,
                      const client::Watch& watch) {
  cluster::StartBackgroundThread([noticed = std::move(noticed),
                                  text = std::string(watch.error.message()),
                                  ends = watch.patience_ends] {
    absl::SleepFor((ends - cluster::MonotonicNow()) / 2);
    if (*noticed || !is_exposed) return;
    cluster::WriteToStderr(absl::StrCat(
        "muster: ", text,
        "\nmuster: Ending this process, as it holds the GIL and may use the "
        "result of a call that has not finished.\n"));
    _exit(EXIT_FAILURE);
  }).detach();
}

struct CheckHandle {
  bool Wait(std::optional<double> seconds) const {
    return call->done || WithoutGil([&] {
             return session->Wait(*call, seconds ? absl::Seconds(*seconds)
                                                 : absl::InfiniteDuration());
           });
  }
  template <client::CheckEvent kEvent>
  void Report() const {
    session->Report(*call, kEvent);
  }

  std::shared_ptr<client::Session> session;
  std::shared_ptr<client::Call> call;
};

}  // namespace

class Checker {
 public:
  explicit Checker(const GroupHandle& handle)
      : session_(handle.Get()->session_) {
    watch_->subgroup = handle.Get()->subgroup_;
    watch_->on_broken = [noticed = noticed_](const client::Watch& watch) {
      if (!*noticed) EndProcessUnless(noticed, watch);
    };
    session_->StartWatch(watch_);
  }

  static void Bind(nb::module_& module);

 private:
  CheckHandle Start(const std::string& collective, const SpecList& inputs,
                    const nb::dict& fields, double seconds,
                    bool launched_early) const {
    client::CallSpec spec{.subgroup = watch_->subgroup,
                          .timeout = absl::Seconds(seconds),
                          .awaited = !launched_early,
                          .site = CallersSite()};
    v1::Collective kind = v1::COLLECTIVE_UNSPECIFIED;
    v1::Collective_Parse(collective, &kind);
    spec.descriptor.set_collective(kind);
    spec.descriptor.set_check_only(true);
    spec.descriptor.set_launched_early(launched_early);
    AddSpecList(inputs, *spec.descriptor.mutable_inputs());
    for (const auto& [field, value] : fields)
      SetField(nb::cast<std::string_view>(field), value, spec);
    return {session_, session_->Start(std::move(spec))};
  }

  std::shared_ptr<client::Session> session_;
  std::shared_ptr<client::Watch> watch_ = std::make_shared<client::Watch>();
  std::shared_ptr<std::atomic<bool>> noticed_ =
      std::make_shared<std::atomic<bool>>(false);
};

void Checker::Bind(nb::module_& module) {
  using Self = const Checker&;
  nb::class_<Checker>(module, "Checker")
      .def(nb::init<const GroupHandle&>())
      .def("start", &Checker::Start)
      .def_prop_ro("broken",
                   [](Self self) { return self.watch_->broken.load(); })
      .def_prop_ro("left", [](Self self) { return self.watch_->left.load(); })
      .def_prop_ro("patience",
                   [](Self self) {
                     return absl::ToDoubleSeconds(self.session_->patience());
                   })
      .def("raise_if_broken",
           [](Self self) {
             if (self.watch_->broken) Check(self.watch_->error);
           })
      .def("notice", [](Self self) { *self.noticed_ = true; })
      .def("announce_leaving",
           [](Self self) {
             self.session_->AnnounceLeaving(self.watch_->subgroup.get());
           })
      .def("send_heard",
           [](Self self) { self.session_->SendHeard(*self.watch_); })
      .def("await_all_heard",
           [](Self self) {
             Release([&] { self.session_->AwaitAllHeard(*self.watch_); });
           })
      // It keeps the GIL, so that the program goes no further meanwhile.
      .def("exit_once_all_heard", [](Self self) {
        self.session_->SendHeard(*self.watch_);
        self.session_->AwaitAllHeard(*self.watch_);
        _exit(EXIT_FAILURE);
      });
}

void BindChecks(nb::module_& module) {
  using Self = const CheckHandle&;
  using enum client::CheckEvent;
  nb::class_<CheckHandle>(module, "Check")
      .def_prop_ro(
          "agreed",
          [](Self self) { return self.call->done && self.call->status.ok(); })
      .def_prop_ro("source",
                   [](Self self) { return self.call->facts().source; })
      .def("wait", &CheckHandle::Wait, nb::arg().none())
      .def(
          "cancel",
          [](Self self) { Release([&] { self.session->Cancel(*self.call); }); })
      .def("check",
           [](Self self) {
             self.Wait(std::nullopt);
             Check(self.call->done ? self.call->status
                                   : self.session->CheckProcess());
           })
      .def("notify",
           [](Self self, int64_t token) {
             NotifyWhenDone(*self.session, *self.call, token);
           })
      .def("report_launched", &CheckHandle::Report<kLaunched>)
      .def("report_finished", &CheckHandle::Report<kFinished>)
      .def("report_overdue", &CheckHandle::Report<kOverdue>);
  Checker::Bind(module);
  module.def("checks_finite", [] {
    return ValueOf(client::ExtraChecks::OfEnvironment()).finite;
  });
  module.def("write_to_stderr", cluster::WriteToStderr);
  module.def("set_exposed", [](bool exposed) { is_exposed = exposed; });
}

}  // namespace muster::python
